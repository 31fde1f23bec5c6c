"""Which of PyTorch's calls `optimize` hands to which operator, and how the planner treats all the others."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from luciola import memory
from luciola.memory import Precision
from luciola.nn import (
    _activations,
    _attention,
    _batch_norm,
    _comparisons,
    _convolution,
    _dropout,
    _gelu,
    _linear,
    _loss,
    _norm,
    _pool,
    _recurrent,
    _selection,
)
from luciola.nn._operator import Declined, expect

Predicate = Callable[[Sequence[Any], dict[str, Any]], bool]
Guard = Callable[[Sequence[Any], dict[str, Any]], None]

_MASKED_ACTIVATIONS = """relu relu_ relu6 hardtanh hardtanh_ threshold threshold_ leaky_relu leaky_relu_ hardsigmoid
    hardshrink softshrink clamp clamp_ clip clip_ clamp_min clamp_min_ clamp_max clamp_max_"""


class Substitution(NamedTuple):
    attempt: Callable[..., Any]
    effect: str  # for `explain`
    # Only the planner can tell whether a mask would add to a tensor that is kept anyway.
    needs_planner: bool = False
    is_random: Predicate = lambda args, kwargs: False
    # False for calls of a function that it never means to serve, which `explain` then does not list.
    concerns: Predicate = lambda args, kwargs: True
    # Raises `Declined` where the operator would work but not pay.
    guard: Guard | None = None
    serves_gpus: bool = False


def _argument(position: int, name: str, default: Any = None) -> Callable[[Sequence[Any], dict[str, Any]], Any]:
    return lambda args, kwargs: args[position] if position < len(args) else kwargs.get(name, default)


def _both(*arguments: Callable[[Sequence[Any], dict[str, Any]], Any]) -> Predicate:
    return lambda args, kwargs: all(argument(args, kwargs) for argument in arguments)


def _expect_activations(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    expect(not any(isinstance(item, torch.nn.Parameter) for item in args), "a parameter is kept anyway")


def _expect_new_condition(position: int, name: str) -> Guard:
    def guard(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        condition, tape = _argument(position, name)(args, kwargs), memory.active_tape()
        is_new = isinstance(condition, Tensor) and tape is not None and tape.is_first_use_of_new(condition)
        expect(is_new, "the condition is kept anyway")

    return guard


def _expect_classes_last(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    logits = _argument(0, "input")(args, kwargs)
    is_by_row = isinstance(logits, Tensor) and logits.dim() > 1 and logits.stride(1) == 1
    expect(is_by_row, "classes are not the innermost dimension, and a copy would cost what it saves")


def _recurrent_net(substitute: Callable[..., Any]) -> Substitution:
    def attempt(*args: Any, **kwargs: Any) -> Any:
        result = substitute(_dropout.dropout, *args, **kwargs)
        if result is NotImplemented:
            raise Declined("PyTorch's own is as good for these arguments")
        return result

    def has_dropout(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        position = 5 if len(args) > 3 and isinstance(args[3], bool) else 6  # a packed sequence has one argument more
        return _both(_argument(position, "dropout"), _argument(position + 1, "train"))(args, kwargs)

    return Substitution(attempt, "fused cells", is_random=has_dropout)


def spellings(name: str) -> list[Callable[..., Any]]:
    """The function `name` in each place where PyTorch has it."""
    return [getattr(owner, name) for owner in (F, torch, Tensor) if hasattr(owner, name)]


def _table() -> dict[Callable[..., Any], Substitution]:
    table: dict[Callable[..., Any], Substitution] = {}

    def add_mask(name: str, operator: Any, guard: Guard | None = None) -> None:
        mask = Substitution(operator.attempt, "bit mask", needs_planner=True, guard=guard)
        table.update(dict.fromkeys(spellings(name), mask))

    for name in _MASKED_ACTIVATIONS.split():
        add_mask(name, getattr(_activations, name), _expect_activations)
    for name in ("abs", "abs_", "minimum", "maximum"):
        add_mask(name, getattr(_comparisons, name), _expect_activations)
    add_mask("min", _comparisons.minimum, _expect_activations)
    add_mask("max", _comparisons.maximum, _expect_activations)
    add_mask("masked_select", _selection.masked_select)
    for name in ("masked_fill", "masked_fill_", "masked_scatter", "masked_scatter_"):
        add_mask(name, getattr(_selection, name), _expect_new_condition(1, "mask"))
    add_mask("where", _selection.where, _expect_new_condition(0, "condition"))
    table[Tensor.where] = table[torch.where]._replace(
        attempt=lambda self, condition, other: _selection.where.attempt(condition, self, other),
        guard=_expect_new_condition(1, "condition"),
    )
    for dims in (1, 2, 3):
        pool = Substitution(_pool.max_pool(dims), "one byte per index", needs_planner=True)
        table.update(dict.fromkeys(spellings(f"max_pool{dims}d"), pool))

    table[F.dropout] = Substitution(_dropout.dropout.attempt, "bit mask", is_random=_argument(2, "training", True))
    table[torch.dropout] = Substitution(
        lambda input, p, train: _dropout.dropout.attempt(input, p, train), "bit mask", is_random=_argument(2, "train")
    )
    for name in ("rrelu", "rrelu_"):
        rrelu = Substitution(getattr(_dropout, name).attempt, "bit mask", True, _argument(3, "training", False))
        table.update(dict.fromkeys(spellings(name), rrelu))
    table[F.scaled_dot_product_attention] = Substitution(
        _attention.scaled_dot_product_attention.attempt, "no weights kept", is_random=_argument(4, "dropout_p")
    )
    table[F.multi_head_attention_forward] = Substitution(
        _attention.multi_head_attention_forward.attempt,
        "no weights kept",
        is_random=_both(_argument(10, "dropout_p"), _argument(13, "training", True)),
    )
    table[F.conv2d] = Substitution(
        _convolution.conv2d, "faster backward", concerns=lambda args, kwargs: _convolution.has_faster_backward(args)
    )
    table[F.batch_norm] = Substitution(_batch_norm.batch_norm, "own backward", True, concerns=_batch_norm.concerns)
    table[F.gelu] = Substitution(_gelu.gelu, "own backward", True, concerns=_gelu.concerns)
    table[F.linear] = Substitution(_linear.linear, "own backward", concerns=_linear.concerns_at(0))
    table[torch.addmm] = Substitution(_linear.addmm, "own backward", concerns=_linear.concerns_at(1))
    table[F.cross_entropy] = Substitution(
        _loss.cross_entropy.attempt, "no log-probabilities", guard=_expect_classes_last
    )
    table[F.rms_norm] = table[torch.rms_norm] = Substitution(_norm.rms_norm.attempt, "fused")
    table[torch.lstm] = _recurrent_net(_recurrent.substitute_lstm)
    table[torch.gru] = _recurrent_net(_recurrent.substitute_gru)
    # For the others, PyTorch has fused kernels on a GPU that keep as little.
    for function, substitution in table.items():
        if substitution.effect == "bit mask" or function is F.cross_entropy:
            table[function] = substitution._replace(serves_gpus=True)
    return table


SUBSTITUTIONS = _table()


class Role(enum.Enum):
    COMPUTES = enum.auto()
    LOOKS = enum.auto()  # reads metadata or makes a view, so the planner need not see it
    TAKES_ADDRESS = enum.auto()  # after it, the memory may be written unseen
    DIFFERENTIATES = enum.auto()  # ends the forward pass


_LOOKS = """__get__ __set__ __len__ __hash__ __repr__ __format__ size dim ndimension numel nelement stride
    storage_offset element_size is_contiguous is_floating_point is_complex get_device view view_as transpose permute t
    unsqueeze squeeze expand expand_as unflatten split chunk unbind narrow select movedim detach requires_grad_
    retain_grad register_hook _set_grad_enabled"""
_TAKES_ADDRESS = """data_ptr numpy __array__ __dlpack__ untyped_storage storage _typed_storage share_memory_ apply_ map_
    map2_ record_stream __deepcopy__ __reduce_ex__"""
_ROLES = {**dict.fromkeys(_LOOKS.split(), Role.LOOKS), **dict.fromkeys(_TAKES_ADDRESS.split(), Role.TAKES_ADDRESS)}

# Functions whose gradients are smooth in what they save, and so tolerate noise in it.
_PRODUCTS = """linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d matmul __matmul__ mm bmm
    addmm baddbmm einsum"""
_SMOOTH = """mul __mul__ __rmul__ mul_ __imul__ addcmul square batch_norm layer_norm group_norm instance_norm rms_norm
    gelu silu mish hardswish elu selu celu glu tanh sigmoid softmax softmin softplus avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d pad multi_head_attention_forward"""
_PRECISIONS = {
    **dict.fromkeys(_PRODUCTS.split(), Precision.ANY),
    **dict.fromkeys(_SMOOTH.split(), Precision.DIFFERENTIABLE),
}
_POWERS = ("pow", "__pow__")


def _is_contiguous(tensor: Tensor, *shape: Any) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_contiguous()


# When these return their argument or a view of it. They are given the positional arguments of a call without keywords.
_IDLE: dict[Callable[..., Any], Callable[..., bool]] = {
    Tensor.contiguous: _is_contiguous,
    Tensor.reshape: _is_contiguous,
    Tensor.flatten: _is_contiguous,
    Tensor.float: lambda tensor: tensor.dtype == torch.float32,
    Tensor.to: lambda tensor, *target: len(target) == 1 and target[0] is tensor.dtype,
}


@dataclass(frozen=True, slots=True)
class Treatment:
    name: str
    role: Role
    precision: Precision
    substitution: Substitution | None
    is_ours: bool
    direct: memory.Direct | None
    is_idle: Callable[..., bool] | None

    def precision_for(self, args: Sequence[Any]) -> Precision:
        is_polynomial = (
            self.name in _POWERS and len(args) == 2 and not isinstance(args[1], Tensor) and args[1] in (2, 3)
        )
        return Precision.DIFFERENTIABLE if is_polynomial else self.precision


@functools.lru_cache(maxsize=4096)
def treatment_of(function: Callable[..., Any]) -> Treatment:
    name = getattr(function, "__name__", "")
    role = _ROLES.get(name, Role.COMPUTES)
    if function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
        role = Role.DIFFERENTIATES
    elif isinstance(function, torch._ops.HigherOrderOperator):
        role = Role.LOOKS  # it refuses dispatch modes that it does not know
    is_ours = hasattr(function, "attempt")
    precision = _PRECISIONS.get(name, Precision.EXACT)
    substitution, direct = SUBSTITUTIONS.get(function), memory.DIRECT.get(function)
    return Treatment(name, role, precision, substitution, is_ours, direct, _IDLE.get(function))
