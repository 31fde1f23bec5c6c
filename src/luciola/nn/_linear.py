"""Large linear layers on a CPU: PyTorch's forward pass, and a backward pass that is faster or smaller."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from luciola import kernels, memory
from luciola.kernels.product import gain_over_blas, product
from luciola.nn._operator import Function, expect, is_supported, needs_formula, needs_grad, room_for_gradient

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
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, is_by_output: bool) -> Tensor:
        """The weight is [outputs, inputs] if it `is_by_output`, and otherwise [inputs, outputs]."""
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        ctx.is_by_output = is_by_output
        if all(ctx.needs_input_grad[:2]) and (tape := memory.active_tape()) is not None:
            tape.may_overwrite(x)
        out = F.linear(x, weight, bias) if is_by_output else torch.addmm(bias, x, weight)
        return out.detach()  # a view made in here could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        slopes, grad_x, grad_weight = grad.reshape(-1, grad.shape[-1]), None, None
        is_formula = needs_formula(grad)
        with torch.autocast("cpu", enabled=False):
            if x is not None:
                factors = slopes.T, x.reshape(-1, x.shape[-1])
                factors = factors if ctx.is_by_output else (factors[1].T, slopes)
                grad_weight = torch.mm(*factors) if is_formula else _weight_gradient(*factors)
                del factors
            if weight is not None:
                matrix = weight if ctx.is_by_output else weight.T
                if is_formula:
                    grad_x = grad @ matrix
                else:
                    shape = *grad.shape[:-1], matrix.shape[1]
                    grad_x = kernels.empty(grad, shape) if x is None else room_for_gradient(x)
                    _multiply(slopes, matrix, grad_x.view(len(slopes), -1))
            return grad_x, grad_weight, slopes.sum(0) if ctx.needs_input_grad[2] else None, None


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


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, is_by_output: bool) -> Tensor:
    expect(is_supported(x, weight, bias) and needs_grad(x, weight) and weight.is_contiguous())
    expect(bias is None or bias.shape == (weight.shape[0 if is_by_output else 1],))
    return _Linear.apply(x, weight, bias, is_by_output)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _apply(input, weight, bias, True)


def addmm(bias: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """As GPT-2 and its kin spell a linear layer."""
    expect(bias is not None)
    return _apply(input, weight, bias, False)
