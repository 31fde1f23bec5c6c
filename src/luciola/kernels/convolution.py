"""Gradients of the kinds of convolution that can be had faster than from oneDNN. Tensors are contiguous float32.

It copies both the input and the gradient into a blocked layout and the result back out of it. For depthwise and 1x1
filters that takes longer than the work itself, and sets the peak of the whole step. For 3x3 it does needless products.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from luciola.kernels._kernel import kernel
from luciola.kernels._layout import empty, empty_like
from luciola.kernels.product import product

WINOGRAD_CHANNELS = 16  # both channel counts must be a multiple
# Enough tiles for the products to run at full speed, and few enough to stay in cache between the transforms.
_WINOGRAD_BYTES, _LEAST_TILES = 3 << 20, 192
# Up to this product of the channel counts, a thread's cache holds the transformed filter and a run of tiles.
NARROW_FILTERS = 128 * 128
_MAX_BYTES_OF_SUMS = 32 << 20  # each thread has its own
# oneDNN's copies of a piece this small reuse the allocator's memory. Those of 20 MiB and more took twice as long.
_PIECE_BYTES_PER_THREAD = 4 << 20

Window = Sequence[Sequence[int]]  # the stride, the padding and the dilation


def is_finite(tensor: Tensor) -> bool:
    """It errs only towards False, where the sum overflows."""
    return math.isfinite(tensor.sum().item())


@kernel(
    "depthwise_backward(Tensor grad, Tensor x, Tensor weight, int[] stride, int[] padding, int[] dilation)"
    " -> (Tensor, Tensor)"
)
def depthwise_backward(grad: Tensor, x: Tensor, weight: Tensor, *window: Sequence[int]) -> tuple[Tensor, Tensor]:
    wanted = True, True, False
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *window, False, (0, 0), len(weight), wanted)[:2]


@depthwise_backward.native
def _(cpu: Any, grad: Tensor, x: Tensor, weight: Tensor, *window: Sequence[int]) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = empty_like(x), empty_like(weight)
    cpu.depthwise_backward(grad, x, weight, grad_x, grad_weight, *window)
    if is_finite(grad_weight * weight):
        return grad_x, grad_weight
    # The kernel also multiplies by the zeros between rows, which would spread a NaN further than PyTorch does.
    return depthwise_backward.reference(grad, x, weight, *window)


# The other kinds fill the gradients that they are given, the filter's first: the input's may be the input's own memory.


def pointwise_backward(
    grad: Tensor, x: Tensor, weight: Tensor, window: Window, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    """For a 1x1 filter, as one matrix product per sample."""
    slopes, matrix = grad.flatten(2), weight.flatten(1)
    read = ..., slice(None, None, window[0][0]), slice(None, None, window[0][1])
    x_read = x if grad.shape[2:] == x.shape[2:] else x[read]
    if grad_weight is not None:
        product(slopes, x_read.flatten(2).mT, grad_weight.view(1, *matrix.shape), False)
    if grad_x is not None:
        grad_read = grad_x if x_read is x else empty(x, x_read.shape)
        product(matrix.T.expand(len(x), -1, -1), slopes, grad_read.flatten(2), False)
        if grad_read is not grad_x:
            grad_x.zero_()[read] = grad_read


def _dense_backward(grad: Tensor, x: Tensor, weight: Tensor, window: Window, wanted: Sequence[bool]) -> Any:
    groups = x.shape[1] // weight.shape[1]
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *window, False, (0, 0), groups, (*wanted, False))


def samples_in_a_piece(sample_bytes: int) -> int:
    return max(1, _PIECE_BYTES_PER_THREAD * torch.get_num_threads() // sample_bytes)


def backward_in_pieces(
    grad: Tensor, x: Tensor, weight: Tensor, window: Window, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    """oneDNN's own, on a few samples at a time."""
    size = samples_in_a_piece(max(grad[0].nbytes, x[0].nbytes))
    for first in range(0, len(x), size):
        piece = slice(first, first + size)
        found = _dense_backward(grad[piece], x[piece], weight, window, (grad_x is not None, grad_weight is not None))
        if grad_weight is not None:
            grad_weight.add_(found[1]) if first else grad_weight.copy_(found[1])
        if grad_x is not None:
            grad_x[piece] = found[0]
        del found


@functools.cache
def _filter_transform(is_flipped: bool) -> Tensor:
    """[16, 9], from a flat filter to its factors."""
    along = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], dtype=torch.float32, device="cpu")
    return torch.kron(along, along).flip(1) if is_flipped else torch.kron(along, along)


def _bands(images: Tensor, channels: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """For each run of rows of tiles over `images`: its place, and room for tiles of each number of channels."""
    down, across = -(-images.shape[2] // 2), -(-images.shape[3] // 2)
    total, tiles = len(images) * down, max(_LEAST_TILES, _WINOGRAD_BYTES // (16 * 4 * max(channels)))
    size = -(-total // max(1, total * across // tiles))
    rooms = [images.new_empty(16 * size * across * count) for count in channels]
    for first in range(0, total, size):
        tiles = min(size, total - first) * across
        views = (room[: 16 * tiles * count].view(16, tiles, count) for room, count in zip(rooms, channels, strict=True))
        yield (down, across, first), *views


def _by_group(groups: int, *batches: Tensor) -> list[Tensor]:
    """Views in which each group of a sample's channels is an image of its own."""
    return [images.view(len(images) * groups, -1, *images.shape[2:]) for images in batches]


def _unit_window(padding: int) -> Window:
    return (1, 1), (padding, padding), (1, 1)


@kernel("winograd_input_gradient(Tensor grad, Tensor weight, int padding, Tensor(a!) grad_x) -> ()")
def winograd_input_gradient(grad: Tensor, weight: Tensor, padding: int, grad_x: Tensor) -> None:
    grad_x.copy_(_dense_backward(grad, grad_x, weight, _unit_window(padding), (True, False))[0])


@winograd_input_gradient.native
def _(cpu: Any, grad: Tensor, weight: Tensor, padding: int, grad_x: Tensor) -> None:
    factors = (_filter_transform(is_flipped=True) @ weight.view(-1, 9).T).view(16, *weight.shape[:2])
    if (groups := grad_x.shape[1] // weight.shape[1]) > 1 or weight.shape[:2].numel() <= NARROW_FILTERS:
        slopes, results = _by_group(groups, grad, grad_x)
        cpu.narrow_input_gradient(slopes, factors.unflatten(1, (groups, -1)), results, padding)
    else:
        for place, slopes, products in _bands(grad_x, weight.shape[:2]):
            cpu.winograd_spread(grad, slopes, 4, 2 - padding, *place)
            product.run(slopes, factors, products, False)
            cpu.winograd_gather(products, grad_x, place[-1])
    if not is_finite(grad_x):  # its differences turn infinities into NaNs
        winograd_input_gradient.reference(grad, weight, padding, grad_x)


@kernel("winograd_filter_gradient(Tensor grad, Tensor x, Tensor weight, int padding) -> Tensor")
def winograd_filter_gradient(grad: Tensor, x: Tensor, weight: Tensor, padding: int) -> Tensor:
    return _dense_backward(grad, x, weight, _unit_window(padding), (False, True))[1]


@winograd_filter_gradient.native
def _(cpu: Any, grad: Tensor, x: Tensor, weight: Tensor, padding: int) -> Tensor:
    if (groups := x.shape[1] // weight.shape[1]) > 1 or weight.shape[:2].numel() <= NARROW_FILTERS:
        threads = min(cpu.threads(), max(2, _MAX_BYTES_OF_SUMS // (weight.nbytes // 9 * 16)))
        by_thread = weight.new_zeros(threads, 16, groups, len(weight) // groups, weight.shape[1])
        cpu.narrow_filter_gradient(*_by_group(groups, grad, x), by_thread, padding)
        sums = by_thread.sum(0)
    else:
        sums = weight.new_zeros(16, *weight.shape[:2])
        for place, slopes, windows in _bands(grad, weight.shape[:2]):
            cpu.winograd_spread(grad, slopes, 2, 0, *place)
            cpu.winograd_spread(x, windows, 4, padding, *place)
            product.run(slopes.mT, windows, sums, True)
    grad_weight = (_filter_transform(is_flipped=False).T @ sums.view(16, -1)).T.reshape(weight.shape)
    return grad_weight if is_finite(grad_weight) else winograd_filter_gradient.reference(grad, x, weight, padding)


def winograd_backward(
    grad: Tensor, x: Tensor, weight: Tensor, window: Window, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    """For a 3x3 filter with a stride of 1."""
    if grad_weight is not None:
        grad_weight.copy_(winograd_filter_gradient(grad, x, weight, window[1][0]))
    if grad_x is not None:
        winograd_input_gradient(grad, weight, window[1][0], grad_x)
