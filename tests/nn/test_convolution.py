import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import luciola
from tests.helpers import assert_exact_operator, run

pytestmark = pytest.mark.usefixtures("plan_everything")


def pairs(*choices):
    return st.tuples(st.sampled_from(choices), st.sampled_from(choices))


def convolution(stride=1, padding=0, dilation=1):
    return lambda x, weight, bias=None: F.conv2d(
        x, weight, bias, stride, padding, dilation, x.shape[1] // weight.shape[1]
    )


@given(
    extent=pairs(1, 2, 7, 20, 67),
    size=pairs(1, 2, 3, 7),
    stride=pairs(1, 2, 3),
    padding=pairs(0, 1, 3),
    dilation=pairs(1, 2),
)
def test_depthwise(backend, extent, size, stride, padding, dilation):
    assume(all(e + 2 * p > d * (s - 1) for e, p, d, s in zip(extent, padding, dilation, size, strict=True)))
    theirs, inputs = (
        convolution(stride, padding, dilation),
        (torch.randn(3, 5, *extent), torch.randn(5, 1, *size), torch.randn(5)),
    )
    assert_substituted_and_exact(theirs, *inputs)


def assert_substituted_and_exact(theirs, *inputs):
    ours = luciola.optimized()(theirs)
    assert ours(inputs[0].clone().requires_grad_(), *inputs[1:]).grad_fn.name() == "_ConvolutionBackward"
    assert_exact_operator(ours, theirs, *inputs)


@pytest.mark.parametrize("stride", [1, 2, (3, 1)])
@pytest.mark.parametrize("channels", [5, 300])
@pytest.mark.parametrize("gain", [0, 2], ids=["BLAS", "native"])
def test_pointwise(monkeypatch, stride, channels, gain):
    monkeypatch.setattr("luciola.kernels.product.gain_over_blas", lambda: gain)
    inputs = torch.randn(3, channels, 30, 27), torch.randn(7, channels, 1, 1), torch.randn(7)
    assert_substituted_and_exact(convolution(stride), *inputs)


@pytest.mark.parametrize("padding", range(3))
@pytest.mark.parametrize("shape", [(50, 64, 4, 5), (5, 80, 15, 14), (1, 64, 7, 601), (2, 64, 83, 34)])
@pytest.mark.parametrize("path", ["narrow", "wide, native", "wide, BLAS"])
def test_three_by_three(monkeypatch, instruction_set, shape, padding, path):
    monkeypatch.setattr("luciola.kernels.convolution.NARROW_FILTERS", math.inf if path == "narrow" else 0)
    monkeypatch.setattr("luciola.kernels.product.gain_over_blas", lambda: 0 if "BLAS" in path else 2)
    inputs = torch.randn(shape).relu(), torch.randn(96, shape[1], 3, 3), torch.randn(96)
    assert_substituted_and_exact(convolution(1, padding), *inputs)


@pytest.mark.parametrize("padding", range(3))
@pytest.mark.parametrize("shape", [(5, 96, 15, 14), (1, 96, 43, 34)])
def test_three_by_three_in_groups(instruction_set, shape, padding):
    assert_substituted_and_exact(convolution(1, padding), torch.randn(shape), torch.randn(144, 32, 3, 3))


@pytest.mark.parametrize("poisoned", range(2))
def test_an_infinity_stays_one_in_three_by_three(poisoned):
    inputs = torch.randn(4, 64, 16, 16), torch.randn(64, 64, 3, 3)
    inputs[poisoned][0, 0, 1, -1] = math.inf
    results = (run(function, *inputs) for function in (luciola.optimized()(convolution()), convolution()))
    torch.testing.assert_close(*results, equal_nan=True, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("poisoned", range(2))
def test_a_nan_spreads_no_further_than_in_pytorch(poisoned):
    inputs = torch.randn(2, 3, 9, 9), torch.randn(3, 1, 3, 3)
    inputs[poisoned][0, 0, 1, -1] = math.nan
    torch.testing.assert_close(
        run(luciola.optimized()(convolution()), *inputs), run(convolution(), *inputs), equal_nan=True
    )


def test_second_derivatives():
    x, weight = torch.randn(2, 3, 9, 9, requires_grad=True), torch.randn(3, 1, 3, 3, requires_grad=True)

    def penalty_gradient(function):
        (slope,) = torch.autograd.grad(function(x, weight).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    results = penalty_gradient(luciola.optimized()(convolution())), penalty_gradient(convolution())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("padding", "dilation"), [("same", 1), ("same", 2), ("valid", 1)])
@pytest.mark.parametrize("filters", [(6, 1, 5, 3), (4, 6, 1, 1)])
def test_padding_by_name(padding, dilation, filters):
    assert_substituted_and_exact(convolution(1, padding, dilation), torch.randn(2, 6, 20, 21), torch.randn(filters))


def test_a_wide_depthwise_filter_in_channels_last():
    x, weight = torch.randn(2, 6, 11, 9).contiguous(memory_format=torch.channels_last), torch.randn(6, 1, 7, 7)
    assert_substituted_and_exact(convolution(1, 3), x, weight)
    ours, theirs = (run(f, x, weight) for f in (luciola.optimized()(convolution(1, 3)), convolution(1, 3)))
    assert ours[1].stride() == theirs[1].stride()


@pytest.mark.parametrize(("filters", "stride"), [((8, 6, 3, 3), 2), ((8, 3, 5, 2), 1)])
def test_a_large_batch_in_pieces(monkeypatch, filters, stride):
    monkeypatch.setattr("luciola.kernels.convolution._PIECE_BYTES_PER_THREAD", 8000 // torch.get_num_threads())
    assert_substituted_and_exact(convolution(stride, 1), torch.randn(7, 6, 12, 12), torch.randn(filters))


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (5, 1)])
@pytest.mark.parametrize("other_use", ["none", "held", "saved", "twice"])
def test_the_inputs_memory_is_reused_only_when_nothing_else_reads_it(monkeypatch, size, stride, other_use):
    monkeypatch.setattr("luciola.kernels.convolution._PIECE_BYTES_PER_THREAD", 1)
    x, weight = torch.randn(3, 32, 30, 30, requires_grad=True), torch.randn(32, 32, size, size, requires_grad=True)

    def results(scope):
        with scope:
            hidden = F.silu(x * 2)
            loss = hidden.square().mean() if other_use == "saved" else 0
            loss = loss + convolution(stride)(hidden, weight).mean()
        hidden = [hidden] if other_use == "held" else []
        first = torch.autograd.grad(loss, (x, weight), retain_graph=True) if other_use == "twice" else ()
        return *first, *torch.autograd.grad(loss, (x, weight)), *hidden

    torch.testing.assert_close(results(luciola.optimized()), results(torch.enable_grad()))
