import csv
import json

import torch

from luciola import debug


def record(folder, model, step, /, tag="run", optimizer=None, hook=None, **switch):
    """Dump one step, and return the path of its index."""
    folder.mkdir(exist_ok=True)
    debug.set_dump_path(folder, tag)
    debug.register_hook(model, debug.acc_cmp_dump, **(hook or {}))
    try:
        torch.manual_seed(0)
        model.zero_grad()
        debug.set_dump_switch("ON", **switch)
        step(model).backward()
        if optimizer is not None:
            optimizer.step()
        debug.set_dump_switch("OFF")
    finally:
        debug.unregister_hook()
    prefix = f"{switch['mode']}_" if "mode" in switch else ""
    return folder / f"{tag}_v2.0" / f"rank{(hook or {}).get('rank', 0)}" / f"{prefix}dump.pkl"


def lines_of(index):
    return {line[0]: line for line in map(json.loads, index.read_text().splitlines())}


def paths(candidate, reference):
    return {
        "npu_pkl_path": str(candidate),
        "bench_pkl_path": str(reference),
        "npu_dump_data_dir": str(candidate.with_suffix("")),
        "bench_dump_data_dir": str(reference.with_suffix("")),
    }


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
