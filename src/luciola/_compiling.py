"""Telling whether `torch.compile` is at work. It imports nothing of Luciola's, so `--optimize` can use it early."""

import torch
from torch.compiler import is_compiling

_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_under_compiler() -> bool:
    # Dynamo runs a frame without tensors as plain Python, so `is_compiling` alone would miss it.
    return is_compiling() or bool(_frame_callback())
