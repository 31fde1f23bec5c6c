"""Large batch norms on a CPU: PyTorch's forward pass, and a backward pass that writes the gradient over the input."""

from typing import Any

import torch
from torch import Tensor

from luciola import kernels, memory
from luciola.kernels import norms
from luciola.nn._operator import (
    Function,
    expect,
    is_supported,
    is_worth_overwriting,
    needs_formula,
    needs_grad,
    room_for_gradient,
)

_MIN_PLANE = 16


class _BatchNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, running: Any, momentum: float, eps: float) -> Tensor:
        out, mean, scale = torch.native_batch_norm(x, weight, bias, running[0], running[1], True, momentum, eps)
        ctx.save_for_backward(x, weight, mean, scale, *running)  # what PyTorch saves, so that a change is its error
        ctx.eps = eps
        if (tape := memory.active_tape()) is not None:
            tape.may_overwrite(x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, scale, *_), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if needs_formula(grad):
            arguments = grad, x, weight, None, None, mean, scale, True, ctx.eps, wanted
            return *torch.ops.aten.native_batch_norm_backward(*arguments), None, None, None
        grad_x = room_for_gradient(x)
        grad_weight, grad_bias = norms.batch_norm_backward(
            kernels.contiguous(grad), kernels.contiguous(x), weight, mean, scale, grad_x
        )
        return grad_x, grad_weight if wanted[1] else None, grad_bias if wanted[2] else None, None, None, None


def concerns(args: Any, kwargs: dict[str, Any]) -> bool:
    """A quick look at a call, as `F.batch_norm` hands it to a mode."""
    return kwargs.get("training") is True and is_worth_overwriting(args[0]) and args[0].shape[2:].numel() >= _MIN_PLANE


def batch_norm(
    x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Tensor:
    vectors = mean, variance, weight, bias
    expect(training and is_supported(x, *vectors) and needs_grad(x))
    expect(all(v is None or (v.shape == x.shape[1:2] and v.is_contiguous()) for v in vectors))
    expect((mean is None) == (variance is None) and not needs_grad(mean, variance))
    expect(isinstance(momentum, float) and isinstance(eps, float) and eps > 0)
    return _BatchNorm.apply(x, weight, bias, (mean, variance), momentum, eps)
