"""What all operators share: when they run, how they show themselves to modes, and their second derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from luciola import kernels, memory

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in kernels.FLOATS}
# A smaller gradient gets memory that was just freed, and a Python function would cost more than it saves.
_MIN_OVERWRITTEN_BYTES = 2 << 20


class Operator(Protocol[P, R_co]):
    """A public function, and the attempt behind it that raises `Declined` rather than call PyTorch."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def attempt(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


def operator(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` one call to function modes and tensor subclasses, as PyTorch's own functions are."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.compiler.is_compiling():
            relevant = (*args, *kwargs.values())
            if has_torch_function(relevant):
                return handle_torch_function(call, relevant, *args, **kwargs)
        return function(*args, **kwargs)

    return call


class Declined(Exception):
    """An attempt does not fully understand a call, and has changed nothing. The text says why, for `explain`."""


UNSUPPORTED = "these arguments are left to PyTorch"


def expect(condition: object, reason: str = UNSUPPORTED) -> None:
    if not condition:
        raise Declined(reason)


def try_attempt(attempt: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The attempt's result, or a `Declined` that is returned rather than raised."""
    try:
        return attempt(*args, **kwargs)
    except Declined as declined:
        return declined.with_traceback(None)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        return Declined(UNSUPPORTED)  # the arguments did not bind: `out=`, or a NumPy spelling


def in_place_of(original: Callable[..., Any]) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Make an operator of an attempt. Calls that it declines go to `original`, which also raises PyTorch's errors."""

    def decorate(attempt: Callable[P, R]) -> Operator[P, R]:
        @functools.wraps(attempt)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            result = try_attempt(attempt, args, kwargs)
            return original(*args, **kwargs) if isinstance(result, Declined) else result

        run.attempt = attempt  # type: ignore[attr-defined]
        return cast("Operator[P, R]", operator(run))

    return decorate


def is_number(value: object, dtype: torch.dtype) -> bool:
    """Whether `value` is a Python number that PyTorch converts to `dtype` without complaint, and not NaN."""
    return isinstance(value, (int, float)) and (abs(value) <= _LARGEST[dtype] or abs(value) == math.inf)


def per_dimension(value: Any, dims: int) -> list[int]:
    """A size that PyTorch takes as one number or as one for each dimension."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    expect(len(values) in (1, dims) and all(type(item) is int for item in values))
    return values * (dims // len(values))


def is_transformed() -> bool:
    """Whether a compiler, a tracer, `torch.func` or forward-mode differentiation needs PyTorch's own operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def is_supported(first: object, *others: object) -> bool:
    """Whether kernels take these: plain floating-point tensors of one dtype and device, the first not empty.

    Any of `others` may be None.
    """
    if is_transformed() or not isinstance(first, Tensor):
        return False
    if first.dtype not in kernels.FLOATS or not kernels.is_plain(first) or not first.numel():
        return False
    return not others or all(
        other is None
        or (
            isinstance(other, Tensor)
            and other.dtype == first.dtype
            and other.device == first.device
            and kernels.is_plain(other)
        )
        for other in others
    )


def has_kernel_as_it_is(x: Tensor) -> bool:
    """For the operators that autocast widens on a GPU, where they are then left to PyTorch."""
    return x.is_cpu or (x.is_cuda and (x.itemsize > 2 or not torch.is_autocast_enabled("cuda")))


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The arguments as autocast hands them to a matrix product."""
    expect(isinstance(tensors[0], Tensor) and not tensors[0].is_meta)
    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    eligible = kernels.FLOATS - {torch.float64}
    return tuple(item.to(dtype) if isinstance(item, Tensor) and item.dtype in eligible else item for item in tensors)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


class Function(torch.autograd.Function):
    """The base of the operators' functions. As in PyTorch's own, no incoming gradient gives none, rather than zeros.

    Optimizers tell the two apart: they decay a weight whose gradient is zero, and skip one that has none.
    """

    def __init_subclass__(cls) -> None:
        forward, backward = cls.forward, cls.backward

        def forward_leaving_gaps(ctx: Any, *inputs: Any) -> Any:
            ctx.set_materialize_grads(False)
            return forward(ctx, *inputs)

        def backward_if_given(ctx: Any, *grads: Tensor | None) -> Any:
            for grad in grads:
                if grad is not None:
                    return backward(ctx, *grads)
            return (None,) * len(ctx.needs_input_grad)

        own: Any = cls
        own.forward, own.backward = staticmethod(forward_leaving_gaps), staticmethod(backward_if_given)
        # The Python layer of `apply` serves only `torch.func`, which the operators step aside for.
        own.apply = super(torch.autograd.Function, cls).apply  # type: ignore[misc]


def needs_formula(*grads: Tensor | None) -> bool:
    """Whether a backward pass has to be differentiable itself, or was given a batch of gradients, or dual ones."""
    is_differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
    return is_differentiated or not all(grad is None or kernels.is_plain(grad) for grad in grads)


def is_asked_for(ctx: Any, index: int) -> bool:
    """`needs_input_grad`, which also heeds the `inputs` of `autograd.grad`. Only tensors may come before `index`."""
    if not ctx.needs_input_grad[index] or torch.compiler.is_compiling():
        return bool(ctx.needs_input_grad[index])
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[index][0])
    except RuntimeError:  # for a leaf that is asked for, and outside a backward pass
        return True


def is_worth_overwriting(x: object) -> bool:
    """Whether an operator that is bound by memory gains from a backward pass of our own on this input."""
    if not (isinstance(x, Tensor) and x.is_cpu and x.dtype == torch.float32 and x.requires_grad):
        return False
    return x.nbytes >= _MIN_OVERWRITTEN_BYTES and x.is_contiguous()


def room_for_gradient(saved: Tensor) -> Tensor:
    """A contiguous tensor of the same shape: `saved` itself, if forward told the planner so and nothing else reads it.

    That spares both the memory and the page faults of a new one.
    """
    return saved.data if saved.is_contiguous() and memory.is_disposable(saved) else kernels.empty(saved, saved.shape)


def differentiate(
    formula: Callable[..., Tensor | Sequence[Tensor]], inputs: Sequence[Any], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The gradients of `formula(*inputs)` by autograd, one per input, for when `needs_formula` holds."""
    create_graph = torch.is_grad_enabled()
    is_wanted = [isinstance(item, Tensor) and item.requires_grad for item in inputs]
    device_type = next(grad for grad in grads if grad is not None).device.type
    with torch.enable_grad(), torch.autocast(device_type, enabled=False):
        # Fresh views keep the partial derivatives apart when one input is computed from another.
        views = [item.view_as(item) if wanted else item for item, wanted in zip(inputs, is_wanted, strict=True)]
        result = formula(*views)
    outputs = [result] if isinstance(result, Tensor) else result
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.requires_grad]
    found = iter(
        torch.autograd.grad(
            [out for out, _ in pairs],
            [view for view, wanted in zip(views, is_wanted, strict=True) if wanted],
            [grad for _, grad in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return tuple(next(found) if wanted else None for wanted in is_wanted)
