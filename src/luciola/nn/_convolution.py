"""Convolutions on a CPU: PyTorch's forward pass, and a faster backward pass for the kinds that have one."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from luciola import kernels, memory
from luciola.kernels import convolution
from luciola.nn._operator import (
    Declined,
    Function,
    expect,
    is_asked_for,
    is_supported,
    needs_formula,
    needs_grad,
    per_dimension,
    room_for_gradient,
    try_attempt,
)

# On smaller planes oneDNN's copies stay in cache, and its arithmetic is the faster.
_MIN_POINTWISE_PLANE = 192
# With fewer, Winograd's transforms take as long as they save.
_MIN_WINOGRAD_CHANNELS = 32
# In channels_last, oneDNN is fast up to this width of a depthwise filter. Beyond it, copying to the usual layout pays.
_MAX_CHANNELS_LAST_TAPS = 3
_NO_BETTER = "PyTorch's own backward pass is as good"


class _Way(enum.Enum):
    DEPTHWISE = enum.auto()
    POINTWISE = enum.auto()
    WINOGRAD = enum.auto()
    IN_PIECES = enum.auto()


class _Convolution(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, window: Any, groups: int, way: _Way) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.window, ctx.groups, ctx.way = window, groups, way
        if way is not _Way.DEPTHWISE and (tape := memory.active_tape()) is not None:
            tape.may_overwrite(x)
        stride, padding, dilation = window
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = is_asked_for(ctx, 0), is_asked_for(ctx, 1), ctx.needs_input_grad[2]
        if needs_formula(grad):
            arguments = grad, x, weight, weight.shape[:1], *ctx.window, False, (0, 0), ctx.groups, wanted
            return *torch.ops.aten.convolution_backward(*arguments), None, None, None
        grad, weight = kernels.contiguous(grad), kernels.contiguous(weight)
        grads: tuple[Tensor | None, Tensor | None]
        with torch._C._DisableAutocast():
            if ctx.way is _Way.DEPTHWISE:
                grad_x, grad_weight = convolution.depthwise_backward(grad, kernels.contiguous(x), weight, *ctx.window)
                grads = kernels.with_strides(grad_x, x.stride()), grad_weight
            else:
                grads = room_for_gradient(x) if wanted[0] else None, kernels.empty_like(weight) if wanted[1] else None
                _FILLERS[ctx.way](grad, kernels.contiguous(x), weight, ctx.window, *grads)
        return *grads, grad.sum((0, 2, 3)) if wanted[2] else None, None, None, None


_FILLERS = {
    _Way.POINTWISE: convolution.pointwise_backward,
    _Way.WINOGRAD: convolution.winograd_backward,
    _Way.IN_PIECES: convolution.backward_in_pieces,
}


def _window(weight: Tensor, stride: Any, padding: Any, dilation: Any) -> list[list[int]]:
    stride, dilation = per_dimension(stride, 2), per_dimension(dilation, 2)
    expect(min(stride) > 0)
    if padding == "same":
        reaches = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
        expect(stride == [1, 1] and not any(reach % 2 for reach in reaches))
        padding = [reach // 2 for reach in reaches]
    return [stride, per_dimension(0 if padding == "valid" else padding, 2), dilation]


def _suits_winograd(shape: Sequence[int], filters: Sequence[int], groups: int) -> bool:
    tiles, channels = shape[0] * (shape[2] // 2) * (shape[3] // 2), (filters[0] // groups, filters[1])
    if groups > 1 and channels[0] * channels[1] > convolution.NARROW_FILTERS:
        return False
    is_aligned = not any(count % convolution.WINOGRAD_CHANNELS for count in channels)
    is_large = min(channels) >= _MIN_WINOGRAD_CHANNELS and max(*channels, _MIN_POINTWISE_PLANE) <= tiles
    return is_aligned and is_large and min(shape[2:]) > 3


def _way_for(x: Tensor, weight: Tensor, window: list[list[int]], groups: int) -> _Way | None:
    (stride, padding, dilation), shape, filters = window, x.shape, weight.shape
    if groups == shape[1] == filters[0] != 1:
        is_worth_copying = filters[3] > _MAX_CHANNELS_LAST_TAPS and kernels.is_dense(x)
        return _Way.DEPTHWISE if x.is_contiguous() or is_worth_copying else None
    if not x.is_contiguous():
        return None
    plane = (shape[2] // stride[0]) * (shape[3] // stride[1])
    if groups == 1 and filters[2:] == (1, 1) and padding == [0, 0] and plane >= _MIN_POINTWISE_PLANE:
        return _Way.POINTWISE
    is_plain = stride == dilation == [1, 1] and padding in ([0, 0], [1, 1], [2, 2])
    if is_plain and filters[2:] == (3, 3) and _suits_winograd(shape, filters, groups):
        return _Way.WINOGRAD
    sample_bytes = max(shape[1:].numel(), filters[0] * plane) * x.itemsize
    return _Way.IN_PIECES if shape[0] > 2 * convolution.samples_in_a_piece(sample_bytes) else None


def has_faster_backward(args: Any) -> bool:
    """A look at the positional arguments of `conv2d`, which is how `nn.Conv2d` passes them."""
    if len(args) != 7 or not (isinstance(args[0], Tensor) and isinstance(args[1], Tensor) and args[0].is_cpu):
        return False
    x, weight, _, *window, groups = args
    if not (x.dim() == weight.dim() == 4 and x.numel() and type(groups) is int and groups > 0):
        return False
    window = try_attempt(_window, (weight, *window), {})
    return not isinstance(window, Declined) and _way_for(x, weight, window, groups) is not None


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    expect(is_supported(x, weight, bias) and needs_grad(x, weight) and x.dtype == torch.float32, _NO_BETTER)
    expect(not torch.is_autocast_enabled("cpu") and weight.is_contiguous(), _NO_BETTER)
    window = _window(weight, stride, padding, dilation)
    return _Convolution.apply(x, weight, bias, window, groups, _way_for(x, weight, window, groups))
