"""Faster ways to the very bits that some ATen operators give on a CPU. They pay for the planner's replays.

Each takes the operator's arguments, below autograd, and returns None where it does not apply.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from luciola.kernels import norms
from luciola.kernels._backend import current_backend, native_library
from luciola.kernels._kernel import BY_OPERATOR
from luciola.kernels._layout import HUGE_PAGE_BYTES, empty
from luciola.kernels.convolution import is_finite

aten = torch.ops.aten


def _batch_norm(x: Tensor, vectors: Sequence[Any], momentum: float, eps: float) -> Any:
    weight, bias, mean, variance = vectors
    # PyTorch moves the running statistics without bumping their versions, and has saved them for backward.
    running = (None if tensor is None else tensor.data for tensor in (mean, variance))
    return norms.batch_norm(x, weight, bias, *running, momentum, eps)


@functools.cache
def _batch_norm_matches_pytorch(backend: object) -> bool:
    """How PyTorch rounds depends on its version and compiler, so it is tried."""
    options: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32, "device": "cpu"}
    x, theirs = torch.randn(2, 200, 19, **options) + 1, torch.rand(4, 200, **options)
    ours = theirs.clone()
    expected = *aten.native_batch_norm(x, *theirs.unbind(), True, 0.1, 1e-5), theirs
    return all(map(torch.equal, (*_batch_norm(x, ours.unbind(), 0.1, 1e-5), ours), expected))


def _native_batch_norm(x: Tensor, *arguments: Any) -> Any:
    *vectors, is_training, momentum, eps = arguments
    if not (is_training and x.dtype == torch.float32 and x.dim() > 2 and x.is_contiguous() and x.stride(1) >= 16):
        return None
    fits = all(v is None or (v.dtype == x.dtype and v.shape == x.shape[1:2] and v.is_contiguous()) for v in vectors)
    backend = current_backend()
    if not (fits and x.numel() and eps > 0 and backend.library and _batch_norm_matches_pytorch(backend)):
        return None
    return _batch_norm(x, vectors, momentum, eps)


def _is_large(x: Tensor) -> bool:
    """Whether a result like `x` gains from huge pages, and is contiguous without any doubt about its strides."""
    return x.nbytes >= HUGE_PAGE_BYTES and x.is_floating_point() and x.is_contiguous() and 1 not in x.shape[1:]


def _pointwise(out_form: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def run(x: Tensor, *others: Any, **options: Any) -> Tensor | None:
        if not isinstance(x, Tensor) or not _is_large(x):
            return None
        for other in others:
            is_alike = isinstance(other, Tensor) and (other.shape, other.dtype) == (x.shape, x.dtype)
            if not (isinstance(other, (int, float)) or (is_alike and other.is_contiguous())):
                return None
        return out_form(x, *others, **options, out=empty(x, x.shape))

    return run


def _product(out_form: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def run(*args: Tensor, **options: Any) -> Tensor | None:
        left, right = args[-2:]
        if left.dim() != 2 or right.dim() != 2 or left.shape[0] * right.shape[1] * left.itemsize < HUGE_PAGE_BYTES:
            return None
        return out_form(*args, **options, out=empty(left, (left.shape[0], right.shape[1])))

    return run


def _is_native(*tensors: Tensor | None) -> bool:
    """Whether a kernel may take these as they are, and no other mode would miss the operator."""
    if current_backend().library is None or torch._C._len_torch_dispatch_stack():
        return False
    return all(x is None or (x.dtype == torch.float32 and x.numel() and x.is_contiguous()) for x in tensors)


def _constant_pad(x: Tensor, pad: list[int], value: Any = 0) -> Tensor | None:
    if not (_is_native(x) and len(pad) == 4 and min(pad) >= 0 and x.dim() > 1 and 1 not in x.shape[1:]):
        return None
    if not (isinstance(value, (int, float)) and (abs(value) < 2**24 or value in (-math.inf, math.inf))):
        return None  # PyTorch checks that it fits
    (left, right, top, bottom), (*outer, height, width) = pad, x.shape
    out, cpu = empty(x, (*outer, top + height + bottom, left + width + right)), native_library()
    assert cpu is not None
    cpu.pad_planes(x.view(-1, height, width), out.view(-1, *out.shape[-2:]), top, left, value)
    return out


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Sequence[int]) -> Tensor:
    extents = zip(x.shape[2:], weight.shape[2:], *window, strict=True)
    sizes = [(size + 2 * padding - gap * (taps - 1) - 1) // step + 1 for size, taps, step, padding, gap in extents]
    out, cpu = empty(x, (*x.shape[:2], *sizes)), native_library()
    assert cpu is not None
    cpu.depthwise(x, weight, bias, out, *window)
    return out


@functools.cache
def _depthwise_matches_pytorch(size: torch.Size, has_bias: bool, window: Any, circumstances: Any) -> bool:
    """PyTorch chooses among several kernels by the filter, the batch and the threads, so each case is tried."""
    options: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32, "device": "cpu"}
    x = torch.randn(circumstances[0], size[0], size[2] + 9, size[3] + 10, **options)
    weight, bias = torch.randn(size, **options), torch.randn(size[0], **options) if has_bias else None
    return torch.equal(
        _depthwise(x, weight, bias, *window), aten.convolution(x, weight, bias, *window, False, [0], size[0])
    )


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor | None:
    *window, is_transposed, _, groups = arguments
    if groups == 1 or is_transposed or not (x.dim() == weight.dim() == 4 and _is_native(x, weight, bias)):
        return None
    is_depthwise = (
        x.shape[1] == groups and weight.shape[:2] == (groups, 1) and (bias is None or bias.shape == (groups,))
    )
    stride, padding, dilation = pairs = tuple(map(tuple, window))
    if not (is_depthwise and len(stride) == len(padding) == 2 and dilation == (1, 1) and min(stride) > 0):
        return None
    # A filter's strides can ask for channels_last, and PyTorch skips the padding where this multiplies it.
    is_usual = weight.stride(1) == weight.stride(0) > 1 and (not any(padding) or is_finite(weight))
    fits = all(0 <= own < taps <= size for own, taps, size in zip(padding, weight.shape[2:], x.shape[2:], strict=True))
    circumstances = min(len(x), 2), torch.get_num_threads() > 1, torch._C._get_mkldnn_enabled(), current_backend()
    if not (is_usual and fits and _depthwise_matches_pytorch(weight.shape, bias is not None, pairs, circumstances)):
        return None
    return _depthwise(x, weight, bias, *pairs)


EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _native_batch_norm,
    aten.constant_pad_nd.default: _constant_pad,
    aten.convolution.default: _convolution,
    aten.mm.default: _product(torch.mm),
    aten.addmm.default: _product(torch.addmm),
    aten.add.Tensor: _pointwise(torch.add),
    aten.mul.Tensor: _pointwise(torch.mul),
    aten.pow.Tensor_Scalar: _pointwise(torch.pow),
    aten.tanh.default: _pointwise(torch.tanh),
    aten.gelu.default: _pointwise(aten.gelu.out),
    aten.silu.default: _pointwise(aten.silu.out),
}


def run(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)` on plain tensors, by its equivalent if it has one."""
    if op in BY_OPERATOR and not torch._C._len_torch_dispatch_stack():
        return BY_OPERATOR[op].run(*args)
    equivalent = EQUIVALENTS.get(op)
    if equivalent is not None and all(item.is_cpu for item in args if isinstance(item, Tensor)):
        result = equivalent(*args, **kwargs)
        if result is not None:
            return result
    return op(*args, **kwargs)
