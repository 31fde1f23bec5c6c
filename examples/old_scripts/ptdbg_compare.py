"""A script as one would write it for ptdbg_ascend: dump two runs, and compare them.

luciola python examples/old_scripts/ptdbg_compare.py dump FOLDER bench
luciola python examples/old_scripts/ptdbg_compare.py dump FOLDER npu
luciola python examples/old_scripts/ptdbg_compare.py compare FOLDER
"""

import sys

import torch
from ptdbg_ascend import acc_cmp_dump, compare, register_hook, seed_all, set_dump_path, set_dump_switch
from torch import nn


def dump(folder, tag):
    seed_all()
    # The run called npu stands for a faulty port.
    model = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2 if tag == "npu" else 0.01), nn.Linear(32, 4))
    batch = torch.randn(8, 16)
    set_dump_path(folder, dump_tag=tag)
    register_hook(model, acc_cmp_dump)
    set_dump_switch("ON")
    model(batch).square().mean().backward()
    set_dump_switch("OFF")


def compare_runs(folder):
    paths = {"is_print_compare_log": True}
    for tag in ("npu", "bench"):
        paths[f"{tag}_pkl_path"] = f"{folder}/{tag}_v2.0/rank0/dump.pkl"
        paths[f"{tag}_dump_data_dir"] = f"{folder}/{tag}_v2.0/rank0/dump"
    compare(paths, folder)


if len(sys.argv) < 3:
    sys.exit(__doc__)
{"dump": dump, "compare": compare_runs}[sys.argv[1]](*sys.argv[2:])
