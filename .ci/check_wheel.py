"""Check an installed wheel: check_wheel.py WHEEL. It must run its native kernels on PyTorch's own OpenMP runtime."""

import copy
import re
import sys
import zipfile
from pathlib import Path

import torch

import luciola
from luciola import kernels

OPENMP = re.compile(r"lib[gi]?omp[\w.-]*\.so")


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"{sys.argv[1]}: {problem}")


names = zipfile.ZipFile(sys.argv[1]).namelist()
require(not any(map(OPENMP.search, names)), "it bundles an OpenMP runtime")
for needed in ("py.typed", "_startup/site/sitecustomize.py", "_startup/bin/haienv", "debug/_page/report.js"):
    require(f"luciola/{needed}" in names, f"it lacks {needed}")
require(kernels.current_backend().library is not None, "its native kernels do not load")

model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Dropout())
batch = torch.randn(8, 8, 64, 64)
luciola.debug.assert_close(model, luciola.optimize(copy.deepcopy(model)), lambda net: net(batch).square().mean())
loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if OPENMP.search(line)}
require(len(loaded) == 1, f"the process has these OpenMP runtimes: {sorted(loaded)}")
print(f"Sound, with {loaded.pop()}")
