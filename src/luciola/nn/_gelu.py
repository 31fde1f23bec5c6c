"""Large GELUs on a CPU: PyTorch's forward pass, and a faster backward pass that writes the gradient over the input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from luciola import kernels, memory
from luciola.kernels.gelu import gelu_backward
from luciola.nn._operator import Function, expect, is_supported, is_worth_overwriting, needs_formula, room_for_gradient


class _Gelu(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.approximate = approximate
        if (tape := memory.active_tape()) is not None:
            tape.may_overwrite(x)
        return F.gelu(x, approximate=approximate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        if needs_formula(grad):
            return torch.ops.aten.gelu_backward(grad, x, approximate=ctx.approximate), None
        grad_x = room_for_gradient(x)
        gelu_backward(kernels.contiguous(grad), kernels.contiguous(x), grad_x, ctx.approximate)
        return grad_x, None


def concerns(args: Any, kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and is_worth_overwriting(args[0])


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    expect(is_supported(x) and approximate in ("none", "tanh"))
    return _Gelu.apply(x, approximate)
