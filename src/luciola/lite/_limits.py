"""The sizes for which a trace holds. Tracing follows one side of `if length > 128`, and ONNX keeps no note of that."""

from typing import Any

from torch import Tensor

from luciola.lite._checks import warn
from luciola.lite._example import Axes, FlatModel, resized

_LEAST_TRACED = 2  # PyTorch's own bound, which says nothing of the model
_LARGEST_TRIED = 2048  # running the model on more could take all the memory
_LARGEST_MET = 1 << 20  # beyond it lie the bounds of kernels' index types


def _runs_at(flat: FlatModel, example: list[Tensor], axes: Axes, name: str, size: int) -> bool:
    sizes = ({"batch": 1} if "batch" in axes else {}) | {name: size}
    return size > _LARGEST_TRIED or flat.try_on(resized(example, axes, sizes)) is not None


def warn_of_limits(flat: FlatModel, example: list[Tensor], axes: Axes, program: Any) -> None:
    """A bound past which the model itself fails, such as the end of a table of positions, needs no warning."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    inputs = [values[name] for name in program.graph_signature.user_inputs]
    for name, ((position, axis), *_) in axes.items():
        size = inputs[position].shape[axis]
        if isinstance(size, int) or (span := program.range_constraints.get(size.node.expr)) is None:
            continue
        limits = []
        if span.lower > _LEAST_TRACED and _runs_at(flat, example, axes, name, int(span.lower) - 1):
            limits.append(f"from {span.lower}")
        if span.upper < _LARGEST_MET and _runs_at(flat, example, axes, name, int(span.upper) + 1):
            limits.append(f"up to {span.upper}")
        if limits:
            warn(
                f"The model's code depends on the size {name!r}, and the file has only the path for sizes "
                f"{' '.join(limits)}. It accepts others, and may give wrong results for them: keep requests in range."
            )
