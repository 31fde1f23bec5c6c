"""What a trace takes for constant, and what changes gradients without being an operator."""

import random

import pytest
import torch
from torch import nn

from luciola.strategy import StrategyError
from tests.strategy.programs import Custom, Reference, compiled, strategy_for


def feeds(count=2):
    return [{"x": torch.randn(4, 8)} for _ in range(count)]


def with_a_target_from_inference_mode(self, x):
    with torch.inference_mode():
        target = self.b(x)
    return (self.b(self.a(x)) - target.clone()).square().mean()


def with_a_view_made_without_gradient(self, x):
    with torch.no_grad():
        row = self.b.weight[0]
    return (self.a(x) * row).square().mean()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (self.b(x) * self.a(x).data).square().mean(),
        lambda self, x: (self.a(x) @ self.b.weight.data + self.b(x)).square().mean(),
        lambda self, x: torch.sparse.mm(self.neighbours, self.a(x)).square().mean(),
        with_a_target_from_inference_mode,
        with_a_view_made_without_gradient,
    ],
)
def test_gradients_stop_where_they_do_in_eager(forward):
    model = Custom(forward, neighbours=nn.Buffer(torch.eye(4).to_sparse(), persistent=False))
    strategy = strategy_for(model)
    with compiled(model, strategy, ["x"]) as program:
        Reference(model, strategy).assert_followed_by(program, feeds())


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: setattr(self.a.weight, "data", self.a.weight * 0.5) or self.a(x).sum(), r"assigns to \.data"),
        (lambda self, x: self.a.requires_grad_(False) and self.b(self.a(x)).sum(), "requires_grad"),
        (lambda self, x: torch.vmap(self.a)(x).sum(), "vmap"),
    ],
)
def test_what_a_program_cannot_keep_is_refused(forward, message):
    model = Custom(forward)
    with pytest.raises(StrategyError, match=message):
        compiled(model, strategy_for(model), ["x"], example_feed=feeds()[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "factor", 3.0),
        lambda model: model.a.register_forward_hook(lambda module, inputs, output: output * 2),
        lambda model: setattr(model, "activation", nn.Tanh()),
        lambda model: model.a.weight.data.mul_(0.5),
        lambda model: model.shares.__setitem__(0, 3.0),
        lambda model: setattr(model, "squash", torch.tanh),
        lambda model: setattr(model, "padding", nn.ZeroPad1d(4)),
    ],
    ids=["attribute", "hook", "module", "data", "list", "function", "module of the same class"],
)
def test_a_change_to_the_model_between_runs_takes_effect(change):
    def forward(self, x):
        hidden = self.b(self.activation(self.a(x) * self.factor))
        return self.padding(self.squash(hidden)).square().mean() * self.shares[0]

    parts = {"activation": nn.ReLU(), "padding": nn.ZeroPad1d(1)}
    model = Custom(forward, factor=1.0, shares=[1.0], squash=torch.relu, **parts)
    strategy = strategy_for(model)
    reference = Reference(model, strategy)
    with compiled(model, strategy, ["x"]) as program:
        reference.assert_followed_by(program, feeds())
        for each in (model, reference.model):
            change(each)
        reference.assert_followed_by(program, feeds())


def test_pythons_random_numbers_are_named():
    model = Custom(lambda self, x: self.a(x).sum() * random.random())
    with pytest.warns(RuntimeWarning, match="generator of Python or NumPy"):
        compiled(model, strategy_for(model), ["x"], example_feed=feeds()[0]).close()


class Counting(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        return super().step()


def test_what_an_optimizer_writes_to_its_groups_comes_back():
    model = Custom(lambda self, x: self.a(x).square().mean())
    optimizer = Counting(model.parameters(), 0.1)
    with compiled(model, strategy_for(model, optimizer=optimizer), ["x"]) as program:
        for feed in feeds(3):
            program.run(feed)
        program.weights_to_host()
        assert optimizer.param_groups[0]["steps"] == 3


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.BatchNorm1d(8, momentum=None), "'a' has momentum=None"), (nn.LazyLinear(8), "a.weight belongs to a lazy")],
)
def test_a_layer_that_cannot_be_traced_is_named(layer, message):
    model = Custom(lambda self, x: self.a(x).sum(), a=layer)
    with pytest.raises(StrategyError, match=message):
        compiled(model, strategy_for(model), ["x"], example_feed=feeds()[0])


def test_a_patched_model_returns_its_plain_values():
    model = Custom(lambda self, x: {"loss": self.a(x).sum(), "rows": len(x), "task": "sum"})
    strategy = strategy_for(model)
    strategy.register_patch()
    try:
        result = model(torch.randn(4, 8))
    finally:
        strategy.release_patch()
    assert (result["rows"], result["task"]) == (4, "sum")
