"""What a trace takes for constant: a model's plain attributes and hooks, and Python's random numbers."""

import contextlib
import functools
import pickle
import random
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (int, float, str, np.generic, type(None), torch.dtype)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def stamp(tensor: Tensor) -> tuple[int, ...]:
    """It changes when the tensor is replaced or written to, unless that is done through `.data`."""
    storage = tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0
    return id(tensor), storage, 0 if tensor.is_inference() else tensor._version


def _plain_items(item: Any) -> Any:
    """Of a list, tuple or dict. Its tensors are left out, as an LSTM lists its weights anew when it is traced."""
    pairs = item.items() if isinstance(item, dict) else enumerate(item)
    return [(key, value) for key, value in pairs if isinstance(key, _PLAIN) and isinstance(value, _PLAIN)]


def _attributes(model: nn.Module) -> dict[str, str]:
    """Hooks such as weight norm's set their tensors anew for each call."""
    found: dict[str, str] = {}
    for path, module in model.named_modules():
        for name, item in vars(module).items():
            if name in _OF_EVERY_MODULE:
                continue
            if isinstance(item, (list, tuple, dict)):
                item = _plain_items(item)
            elif isinstance(item, _FUNCTIONS):
                item = id(item)
            elif isinstance(item, Tensor) and not module._forward_pre_hooks:
                item = stamp(item)
            elif not isinstance(item, _PLAIN):
                continue
            found[f"{path}.{name}".lstrip(".")] = repr(item)
    return found


def fixed_by_tracing(model: nn.Module) -> Any:
    """When this changes, the model has to be traced again."""
    modules = [(type(part), *part._forward_pre_hooks, *part._forward_hooks) for part in model.modules()]
    return _attributes(model), modules


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def warning_of_changes(model: nn.Module) -> Iterator[None]:
    """Around the traced forward pass, whose Python never runs again."""
    before, generators = _attributes(model), _random_state()
    yield
    after = _attributes(model)
    for name in (name for name in before if after.get(name) != before[name]):
        message = f"forward changes the attribute {name}, but a program keeps seeing its first value."
        warnings.warn(f"{message} If forward reads it, make it a buffer.", RuntimeWarning, stacklevel=3)
    if _random_state() != generators:
        message = "forward draws from the generator of Python or NumPy, but a program keeps the first numbers."
        warnings.warn(f"{message} Draw them with torch, or feed them.", RuntimeWarning, stacklevel=3)
