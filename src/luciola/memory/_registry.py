"""Which value each storage holds during a forward pass, and how a recipe may refer to it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from luciola import kernels
from luciola.memory._graph import Call, Ledger, Ref, Value, clock, replace
from luciola.memory._journal import current_journal
from luciola.memory._storage import (
    Loan,
    checksum,
    is_unwritten,
    layout_of,
    mark,
    share_until_written,
    storage_key,
    unmark,
)

# Outside tensors up to this size, such as biases, are copied into the calls that read them.
MAX_COPIED_BYTES = 64 << 10
_NOT_TENSORS = frozenset({int, float, bool, str, tuple, list, torch.Size, type(None)})

Read = list[tuple[Tensor, Value]]


class _UnusableError(Exception):
    """An argument cannot be part of a recipe."""


class _Watch(weakref.ref[torch.UntypedStorage]):
    __slots__ = ("key",)
    key: int


class Registry:
    """Its methods take plain tensors only."""

    def __init__(self, ledger: Ledger, replays_costly: bool, min_bytes: int) -> None:
        self.values: dict[int, Value] = {}  # by storage
        self.borrows_weights = True
        self._ledger, self._replays_costly, self._min_bytes = ledger, replays_costly, min_bytes
        self._journal = current_journal()
        values = self.values
        self._forget = lambda watch: values.pop(watch.key, None)

    def follows(self, tensor: Tensor) -> bool:
        """Whether a tensor is worth a value. Small ones are simply kept, and copied into recipes."""
        return tensor.nbytes >= self._min_bytes or storage_key(tensor) in self.values

    def value_of(self, tensor: Tensor) -> Value:
        value = self.values.get(storage_key(tensor))
        if value is None:
            return self.new_external(tensor)
        if value.is_off_limits or (value.is_external and value.snapshot is None):
            return value
        if is_unwritten(tensor) if value.version is None else value.version == tensor._version:
            return value
        self.retire(value)
        return self.new_external(tensor) if value.is_external else self.new_internal(tensor, "an unseen write")

    def read_by(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Read | None:
        """The activations among arguments that hold no lists of tensors, or None if a tensor is not plain.

        The first is known to be plain. Weights and vectors get values only once a recipe needs them.
        """
        read = []
        for item in (*args, *kwargs.values()) if kwargs else args:
            if type(item) in _NOT_TENSORS:
                continue
            is_common_weight = type(item) is Parameter and item.dim() == 1 and item.layout is torch.strided
            if not (item is args[0] or is_common_weight or kernels.is_plain(item)):
                return None
            if storage_key(item) in self.values or (
                type(item) is Tensor and item.dim() > 1 and item.nbytes >= self._min_bytes
            ):
                read.append((item, self.value_of(item)))
        return read

    def give_up(self, tensor: Tensor) -> None:
        """Someone is taking the tensor's address, and may write through it at any time."""
        value = self.value_of(tensor)
        is_marked = not value.is_external and not value.readers
        value.is_wanted_as_buffer = False
        self.retire(value)
        self.new_external(tensor).is_off_limits = True
        if is_marked:
            unmark(tensor.untyped_storage())

    def close(self) -> None:
        for value in list(self.values.values()):
            if value.is_external:
                value.forget_snapshot()
            elif not value.is_isolated and (storage := value.live()) is not None:
                unmark(storage)
        self.values.clear()

    def _register(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        watch = _Watch(storage, self._forget)
        watch.key = key = storage._cdata
        value = self.values[key] = Value(self._ledger, watch, storage.nbytes(), tensor.dtype, next(clock))
        return value

    def new_external(self, tensor: Tensor) -> Value:
        value = self._register(tensor)
        value.is_external = True
        base = tensor if tensor._base is None else tensor._base
        value.is_weight = value.is_protected = isinstance(base, Parameter)
        return value

    def new_internal(self, tensor: Tensor, producer: str) -> Value:
        value = self._register(tensor)
        value.producer = producer
        if not mark(tensor):
            value.is_external = value.is_off_limits = True
        if self._journal is not None:
            value.owner = self._journal.module
        return value

    def retire(self, value: Value) -> None:
        """The storage is about to hold something else."""
        value.is_current = False
        value.forget_snapshot()
        if value.saves:
            value.overwritten = value.live()
        if value.readers:
            value.isolate()
        elif value.saves:
            value.is_off_limits = True

    def describe(self, op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        """The call as a recipe would hold it, or None if an argument cannot be secured."""
        try:
            return Call(self._ledger, op, *replace(args, kwargs, kernels.PLAIN_TYPES, self._reference))
        except _UnusableError:
            return None

    def _reference(self, tensor: Tensor) -> Ref | Tensor:
        nbytes = tensor.nbytes
        is_vector = nbytes <= MAX_COPIED_BYTES and tensor.dim() < 2
        if (is_vector or nbytes < self._min_bytes) and storage_key(tensor) not in self.values:
            return tensor.data.clone()
        value = self.value_of(tensor)
        if value.is_off_limits:
            raise _UnusableError
        if value.is_external and value.snapshot is None:
            if is_vector:
                return tensor.data.clone()
            self._take_snapshot(value, tensor)
        return Ref(value, layout_of(tensor))

    def _take_snapshot(self, value: Value, tensor: Tensor) -> None:
        if tensor.is_inference():
            raise _UnusableError
        if not self.borrows_weights and (value.is_weight or value.nbytes > tensor.nbytes):
            raise _UnusableError  # holding on to it would undo the sharding that frees it
        value.snapshot = share_until_written(tensor)
        storage = tensor.untyped_storage()
        if value.snapshot is not None:
            value.loan = Loan(storage)
            return
        if value.is_weight and self._replays_costly:  # a mapped checkpoint, say: too large to copy
            value.snapshot, value.checksum = storage, checksum(storage)
        elif self._replays_costly or value.nbytes <= MAX_COPIED_BYTES:
            value.snapshot = storage.clone()
        else:
            raise _UnusableError
        value.version = tensor._version
