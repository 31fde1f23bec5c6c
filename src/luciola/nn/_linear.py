"""Large linear layers on a CPU: PyTorch's forward pass, and a backward pass that is faster or smaller."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from luciola import kernels, memory
from luciola.kernels.product import gain_over_blas, product
from luciola.nn._operator import (
    Function,
    expect,
    is_asked_for,
    is_supported,
    needs_formula,
    needs_grad,
    room_for_gradient,
)

# Below any of these, a Python function or the packing of the factors costs what the product gains.
_MIN_GAIN, _MIN_MULTIPLY_ADDS, _MIN_SIDE = 1.5, 1 << 26, 32
# An output layer is often tied to the embedding. PyTorch's gradient of it is a view, to which autograd cannot add the
# embedding's in place, so that three tensors of the vocabulary's size meet at the end of backward.
_HEAD_BYTES, _HEAD_ASPECT = 16 << 20, 8


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if _is_faster(*left.shape, right.shape[1]):
        product(left[None], right[None], out[None], False)
    else:
        torch.mm(left, right, out=out)


def _weight_gradient(left: Tensor, right: Tensor) -> Tensor:
    out = kernels.empty(left, (len(left), right.shape[1]))
    _multiply(left, right, out)
    # Autograd adds in place only to a storage that Python has never seen, so the memory moves to a new one.
    out = out._lazy_clone()
    out.data_ptr()  # makes it the sole owner, without a copy
    return out


class _Linear(Function):
    """x @ weight + bias, or x @ transposed + bias if that view of the weight is given.

    Like PyTorch, it saves the view, which keeps its memory if `weight.data` is rebound before backward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: Tensor | None, bias: Tensor | None) -> Tensor:
        matrix, ctx.is_transposed = weight if transposed is None else transposed, transposed is not None
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, matrix if ctx.needs_input_grad[0] else None)
        if all(ctx.needs_input_grad[:2]) and (tape := memory.active_tape()) is not None:
            tape.may_overwrite(x)
        return torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix), grad_x, grad_weight, is_formula = ctx.saved_tensors, None, None, needs_formula(grad)
        with torch._C._DisableAutocast():
            if is_asked_for(ctx, 1):
                factors = (grad.t(), x) if ctx.is_transposed else (x.t(), grad)
                grad_weight = torch.mm(*factors) if is_formula else _weight_gradient(*factors)
                del factors
            if is_formula and is_asked_for(ctx, 0):
                grad_x = grad.mm(matrix.t())
            elif is_asked_for(ctx, 0):
                grad_x = kernels.empty(grad, (len(grad), len(matrix))) if x is None else room_for_gradient(x)
                _multiply(grad, matrix.t(), grad_x)
            return grad_x, grad_weight, None, grad.sum(0) if ctx.needs_input_grad[3] else None


def _is_faster(*sides: int) -> bool:
    is_large = min(sides) >= _MIN_SIDE and sides[0] * sides[1] * sides[2] >= _MIN_MULTIPLY_ADDS
    if not is_large or gain_over_blas() < _MIN_GAIN:
        return False
    return torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # type: ignore[attr-defined]  # which is faster still


def _has_better_backward(x: Any, weight: Any) -> bool:
    if not (isinstance(x, Tensor) and x.is_cpu and isinstance(weight, Tensor) and weight.dim() == 2 and weight.numel()):
        return False
    if x.dtype != torch.float32 or torch.is_autocast_enabled("cpu") or x.dim() < 2 or not x.is_contiguous():
        return False
    is_head = weight.requires_grad and weight.nbytes >= _HEAD_BYTES and len(weight) >= _HEAD_ASPECT * weight.shape[1]
    return is_head or _is_faster(x.shape[:-1].numel(), *weight.shape)


def concerns_at(position: int) -> Callable[[Any, dict[str, Any]], bool]:
    """A quick look at a call whose input comes at `position`, with the weight after it."""
    return lambda args, kwargs: not kwargs and len(args) > position + 1 and _has_better_backward(*args[position:][:2])


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int, outputs: int) -> None:
    expect(is_supported(x, weight, bias) and needs_grad(x, weight) and weight.is_contiguous())
    expect(x.shape[-1] == inputs and (bias is None or bias.shape == (outputs,)))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _check(input, weight, bias, weight.shape[1], len(weight))
    if input.dim() == 2:
        return _Linear.apply(input, weight, weight.t(), bias)
    return _Linear.apply(input.view(-1, input.shape[-1]), weight, weight.t(), bias).view(*input.shape[:-1], -1)


def addmm(bias: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """As GPT-2 and its kin spell a linear layer."""
    expect(bias is not None and input.dim() == 2)
    _check(input, weight, bias, *weight.shape)
    return _Linear.apply(input, weight, None, bias)
