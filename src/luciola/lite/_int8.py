"""Quantising an ONNX file to 8 bits, with ONNX Runtime's tools."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from luciola.lite._engine import quantization
from luciola.lite._example import Axes, FlatModel
from luciola.lite._tensor import OPEN, fits


def calibration_samples(flat: FlatModel, inputs: Iterable[Any]) -> list[list[Tensor]]:
    if isinstance(inputs, (Tensor, np.ndarray, Mapping)):
        raise TypeError("calibration_inputs must be a list of examples. For a single one, pass [example].")
    if samples := [flat.tensors_of(sample) for sample in inputs]:
        return samples
    raise ValueError("calibration_inputs is empty. Pass some examples, or None to scale each request on its own.")


def check_samples(samples: list[list[Tensor]], example: list[Tensor], axes: Axes, names: list[str]) -> None:
    shapes = [list(tensor.shape) for tensor in example]
    for position, axis in (place for places in axes.values() for place in places):
        shapes[position][axis] = OPEN
    for index, sample in enumerate(samples):
        if len(sample) != len(example):
            raise TypeError(f"calibration_inputs[{index}] must hold PyTorch tensors for {names}, as the example does.")
        for name, tensor, own, shape in zip(names, sample, example, shapes, strict=True):
            if tensor.dtype != own.dtype or not fits(tensor.shape, shape):
                raise ValueError(
                    f"calibration_inputs[{index}] has {name!r} as {tensor.dtype} {list(tensor.shape)}, but the model "
                    f"takes {own.dtype} {shape}."
                )


class _Samples:
    def __init__(self, feeds: list[dict[str, np.ndarray]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


@contextlib.contextmanager
def _root_logger_untouched() -> Iterator[None]:
    """The tools log advice through the root logger, which would install a handler on it."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def to_int8(source: Path, target: Path, calibration: list[dict[str, np.ndarray]], *, is_split: bool) -> None:
    """Activations get their scales from `calibration`, or without it from each request."""
    tools = quantization()
    # Processors without VNNI add pairs of products in 16 bits, which weights of the full range overflow.
    options = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_split}
    with _root_logger_untouched():
        if calibration:
            tools.quantize_static(
                source, target, _Samples(calibration), activation_type=tools.QuantType.QUInt8, **options
            )
        else:
            tools.quantize_dynamic(source, target, **options)
