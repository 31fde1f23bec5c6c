import copy
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import luciola
from luciola import debug
from luciola.debug._compare.dump import Dump
from tests.debug import models
from tests.debug.models import Lambda, Net, step_on
from tests.debug.recording import lines_of, record


@pytest.fixture(autouse=True)
def _unregister(_nothing_left_open):
    yield
    debug.unregister_hook()


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        return F.relu(self.second(torch.relu_(self.first(x))) + x)


X = torch.linspace(-1, 1, 24).view(2, 3, 4)


def loss(model):
    return model(X).sum()


def tensor(index, name):
    return torch.from_numpy(np.load(index.with_suffix("") / f"{name}.npy"))


def calls_of(index):
    return {call.name: call for call in Dump(index)}


def test_the_files_are_ptdbgs(tmp_path):
    model = Small()
    index = record(tmp_path, model, loss)
    lines = lines_of(index)
    assert list(lines)[:6] == [
        *(f"Functional_linear_0_forward_{part}" for part in ("input.0", "input.1", "input.2", "output")),
        "Torch_relu__0_forward_input.0",
        "Torch_relu__0_forward_output",
    ]
    order = ["Tensor___add___0_forward_output", "Torch_relu_0_forward_output", "Functional_relu_0_forward_output"]
    assert [name for name in lines if name in order] == order
    assert {path.stem for path in index.with_suffix("").iterdir()} == set(lines)
    for name, (_, flag, unused, dtype, shape, statistics) in lines.items():
        data = tensor(index, name)
        assert (flag, unused, dtype, shape) == (0, [], "torch.float32", list(data.shape))
        assert statistics == pytest.approx([data.max().item(), data.min().item(), data.mean().item()], abs=1e-6)
    assert torch.equal(tensor(index, "Torch_relu__0_forward_input.0"), model.first(X))
    assert torch.equal(tensor(index, "Torch_relu__0_forward_output"), model.first(X).relu())
    assert torch.equal(tensor(index, "Functional_linear_0_backward_output.1"), model.first.weight.grad)
    assert torch.equal(tensor(index, "Functional_linear_1_backward_output.2"), model.second.bias.grad)


def test_the_record_is_complete(tmp_path):
    model = models.encoder(16, 1)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model)
    losses = []

    def step(model):
        losses.append(F.mse_loss(model(torch.ones(2, 3, 16)), target=torch.zeros(2, 3, 16), reduction="sum"))
        return losses[0]

    index = record(tmp_path, model, step, optimizer=optimizer)
    calls = calls_of(index)
    attention = calls["Functional_scaled_dot_product_attention_0_backward"]
    assert (attention.module, len(attention.records)) == ("layers.0.self_attn", 4)
    assert calls["Tensor_transpose_0_forward"].records[-1].facts["strides"] == [16, 48, 1]
    last = calls["Functional_mse_loss_0_forward"]
    assert last.facts["arguments"][1]["reduction"] == "sum"
    assert last.source == f"{__file__}:{step.__code__.co_firstlineno + 1}"
    assert last.records[-1].load() == losses[0].item()
    assert "Functional_mse_loss_0_forward_output" not in lines_of(index)
    assert torch.equal(tensor(index, "Optimizer_step_0_forward_input.0"), next(before.parameters()))
    assert torch.equal(tensor(index, "Optimizer_step_0_forward_output.0"), next(model.parameters()))
    assert calls["Tensor_add__0_forward"].module == "layers.0.self_attn"


def test_tensors_given_by_keyword_and_changed_behind_autograds_back(tmp_path):
    def step(model):
        hidden = torch.add(model(X), other=X)
        hidden.data.mul_(2)
        return torch.cat([hidden, X]).sum()

    index = record(tmp_path, Small(), step)
    assert torch.equal(tensor(index, "Torch_add_0_forward_input.other"), X)
    assert torch.equal(tensor(index, "Torch_cat_0_forward_input.0.0"), 2 * tensor(index, "Torch_add_0_forward_output"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_inside_a_checkpoint(tmp_path, reentrant):
    model = Small()
    index = record(tmp_path, model, lambda m: checkpoint(m, X.clone().requires_grad_(), use_reentrant=reentrant).sum())
    name = f"Functional_linear_{2 * reentrant}_backward_output.1"
    assert torch.equal(tensor(index, name), model.first.weight.grad)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (Net(), torch.randn(2, 8, 32)),
        lambda: (models.cnn(), torch.randn(2, 3, 8, 8)),
        lambda: (models.Autocast(models.encoder(16, 1)), torch.randn(2, 8, 16)),
        lambda: (luciola.optimize(models.encoder(64, 1)), torch.randn(8, 64, 64)),
        lambda: (luciola.optimize(models.cnn(), memory_budget=0.5), torch.randn(8, 3, 32, 32)),
    ],
)
def test_recording_changes_no_result_and_no_random_number(tmp_path, build):
    model, x = build()
    recorded = copy.deepcopy(model)
    record(tmp_path, recorded, step_on(x))
    state = torch.get_rng_state()
    torch.manual_seed(0)
    step_on(x)(model).backward()
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), recorded.parameters(), strict=True))


def test_inference_keeps_its_fused_kernels(tmp_path):
    model, x = models.encoder(16, 1).eval(), torch.randn(2, 8, 16)
    with torch.inference_mode():
        expected = model(x) * 2
        debug.set_dump_path(tmp_path)
        debug.register_hook(model, debug.acc_cmp_dump)
        debug.set_dump_switch("ON")
        assert torch.equal(model(x) * 2, expected)
    names = lines_of(tmp_path / "ptdbg_dump_v2.0/rank0/dump.pkl")
    assert {"Torch_TransformerEncoder_0_forward_output", "Tensor___mul___0_forward_output"} <= set(names)
    pickle.dumps(model)


def test_dropout_can_be_switched_off(tmp_path):
    model, x, outputs = models.encoder(16, 1), torch.randn(2, 8, 16), []
    record(tmp_path, model, lambda m: outputs.append(m(x)) or outputs[0].sum(), hook={"dropout": False})
    torch.testing.assert_close(outputs[0], model.eval()(x))


@pytest.mark.parametrize(
    ("switch", "calls", "has_stack"),
    [
        ({"mode": "list", "scope": ["Functional_linear_1"]}, ["linear_1_forward", "linear_1_backward"], True),
        (
            {"mode": "range", "scope": ["Torch_relu__0_forward", "Tensor___add___0_forward"]},
            ["relu__0_forward", "linear_1_forward", "__add___0_forward"],
            True,
        ),
        ({"mode": "api_list", "api_list": ["ReLU"], "dump_mode": "forward"}, ["relu_0_forward"] * 2, False),
        (
            {"mode": "api_list", "api_list": ["linear"], "dump_mode": ["backward"]},
            ["linear_1_backward", "linear_0_backward"],
            False,
        ),
        ({"mode": "stack", "scope": ["Torch_relu__0_b"]}, ["relu__0_backward"], True),
    ],
)
def test_modes(tmp_path, switch, calls, has_stack):
    index = record(tmp_path, Small(), loss, **switch)
    found = calls_of(index)
    assert [name.partition("_")[2] for name in found] == calls
    assert all((call.stack is not None) == has_stack for call in found.values())
    assert any(index.with_suffix("").iterdir()) == (switch["mode"] != "stack")


def test_stacks_start_at_the_call(tmp_path):
    frames = lines_of(record(tmp_path, Small(), loss, mode="api_stack"))["Torch_relu__0_forward_stack_info"][1]
    line = str(Small.forward.__code__.co_firstlineno + 1)
    assert frames[0] == [__file__, line, "forward", "return F.relu(self.second(torch.relu_(self.first(x))) + x)"]


def test_the_filter_and_the_sides(tmp_path):
    def step(model):
        return (model.bfloat16()(X.bfloat16()) * 2.5 * (X > 0)).sum()

    index = record(tmp_path, Small(), step, filter_switch="OFF")
    lines = lines_of(index)
    assert lines["Tensor___mul___0_forward_input.1"][3:] == ["<class 'float'>", "[]", [2.5] * 3]
    assert lines["Tensor___gt___0_forward_output"][3:] == ["torch.bool", [2, 3, 4], [[], [], []]]
    assert lines["Tensor_sum_0_forward_output"][3:5] == ["torch.bfloat16", []]
    assert tensor(index, "Tensor_sum_0_forward_output").dtype == torch.float32
    assert debug.compare_dumps(index, index).ok
    assert all("_output" in name for name in lines_of(record(tmp_path, Small(), loss, dump_mode=["output"])))


def test_statistics_only_and_the_size_limit(tmp_path):
    model = Small()
    whole, summary = record(tmp_path, model, loss), record(tmp_path, model, loss, "summary", summary_only=True)
    assert lines_of(summary) == lines_of(whole)
    assert not any(summary.with_suffix("").iterdir())
    with pytest.warns(RuntimeWarning, match="max_bytes"):
        limited = record(tmp_path, model, loss, "limited", max_bytes=2000)
    assert 1000 < sum(path.stat().st_size for path in limited.with_suffix("").iterdir()) <= 2000
    assert lines_of(limited) == lines_of(whole)
    assert debug.compare_dumps(whole, limited).ok


def test_calls_are_counted_while_off_and_steps_add_up(tmp_path):
    model = Small()
    debug.set_dump_path(tmp_path)
    debug.register_hook(model, debug.acc_cmp_dump, rank=3)
    for step in (None, "off", None, 7):
        if step != "off":
            debug.set_dump_switch("ON", mode="api_list", api_list=["relu_"], dump_mode=["output"], step=step)
        model(X)
        debug.set_dump_switch("OFF")
    run = tmp_path / "ptdbg_dump_v2.0"
    assert list(calls_of(run / "rank3/api_list_dump.pkl")) == ["Torch_relu__0_forward", "Torch_relu__2_forward"]
    assert list(calls_of(run / "step7/rank3/api_list_dump.pkl")) == ["Torch_relu__3_forward"]


def test_a_rerun_replaces_only_our_files(tmp_path):
    index = record(tmp_path, Small(), loss)
    mine = index.with_suffix("") / "Functional_linear_9_forward_output.npy"
    mine.write_text("mine")
    record(tmp_path, Small(), loss, summary_only=True)
    assert list(index.with_suffix("").iterdir()) == [mine]

    index.with_name("dump.calls.jsonl").unlink()
    before = index.read_bytes()
    with pytest.raises(debug.DumpError, match=r"dump\.pkl is not ours"):
        record(tmp_path, Small(), loss)
    assert index.read_bytes() == before


ENDINGS = """
import os, resource, signal, sys, torch
state = torch.get_rng_state()
from luciola.debug import *
assert torch.equal(state, torch.get_rng_state())
model = torch.nn.Linear(8, 8)
for tag in ("full", "crash"):
    set_dump_path(sys.argv[1], tag)
    register_hook(model, acc_cmp_dump)
    set_dump_switch("ON")
    model(torch.ones(2, 8))
    if os.fork() == 0:
        model(torch.ones(3, 8))
        os._exit(0)
    os.wait()
    if tag == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    try:
        model(torch.ones(2000, 8))
    except DumpError as error:
        print(error, flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")
def test_a_full_disk_and_a_crash_leave_a_readable_dump(tmp_path):
    result = subprocess.run([sys.executable, "-c", ENDINGS, tmp_path], capture_output=True, text=True, check=False)
    assert f"Cannot write {tmp_path}/full_v2.0/rank0/dump/Torch_ones_1_forward_output.npy" in result.stdout, result
    for tag in ("full", "crash"):
        index = tmp_path / f"{tag}_v2.0/rank0/dump.pkl"
        assert list(calls_of(index)) == ["Torch_ones_0_forward", "Functional_linear_0_forward"]
        assert "never finished" in str(debug.compare_dumps(index, index))


def test_overflows_are_counted_in_both_directions(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Lambda(lambda x: (x * 0).sqrt()))
    debug.set_dump_path(tmp_path)
    debug.register_hook(model, debug.overflow_check, overflow_nums=2)
    debug.set_overflow_check_switch("OFF")
    spoilt = torch.ones(2) / 0
    debug.set_overflow_check_switch("ON")
    with pytest.warns(RuntimeWarning, match="Overflow 1 of 2: Functional_softplus_0_forward"):
        F.softplus(spoilt)
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="Tensor_sqrt_0_backward in 1") as caught:
        model(X).sum().backward()
    first, second = sorted((tmp_path / "ptdbg_dump_v2.0/rank0").glob("Overflow_info_*_?.pkl"))
    assert str(second) in str(caught.value)
    lines = list(lines_of(first).values())
    assert (lines[0][0].endswith("_stack_info"), lines[1][1]) == (True, 101)
    assert tensor(second, "Tensor_sqrt_0_backward_output.0").isinf().all()


def acl(tmp_path, **settings):
    config = tmp_path / "dump.json"
    config.write_text(json.dumps({"dump": {"dump_list": [], "dump_path": str(tmp_path / "ops"), **settings}}))
    return {"dump_mode": "acl", "dump_config": config}


def operators(tmp_path):
    paths = sorted((tmp_path / "ops").glob("*/0/0/*"), key=lambda path: int(path.name.split(".")[2]))
    return [(path.name.partition(".")[0], dict(np.load(path))) for path in paths]


def test_acl_records_the_operators_of_one_call(tmp_path):
    model = Small()
    record(
        tmp_path, model, loss, hook=acl(tmp_path, dump_mode="all"), mode="acl", scope=["Functional_linear_0_forward"]
    )
    arrays = dict(operators(tmp_path))["addmm"]
    assert np.array_equal(arrays["input.1"], X.view(6, 4))
    assert np.array_equal(arrays["output.0"], model.first(X).detach().view(6, 6))


@pytest.mark.parametrize("given", [None, 3.0])
def test_acl_in_backward_uses_the_given_gradient(tmp_path, given):
    model = Small()
    np.save(tmp_path / "gradient.npy", np.full((2, 3, 4), given or 0, np.float32))

    def step(model):
        if given:
            debug.set_backward_input([tmp_path / "gradient.npy"])
        return loss(model)

    record(tmp_path, model, step, hook=acl(tmp_path), mode="acl", scope=["Functional_linear_1_backward"])
    arrays = dict(operators(tmp_path))["sum"]
    assert list(arrays) == ["output.0"]
    assert np.array_equal(arrays["output.0"][0], [6 * given] * 4 if given else model.second.bias.grad)


def test_acl_replays_an_overflow(tmp_path):
    debug.register_hook(Small(), debug.overflow_check, **acl(tmp_path))
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="Torch_exp_0_forward"):
        torch.exp(X * 1000)
    assert [name for name, _ in operators(tmp_path)] == ["exp"]


def test_seed_all(monkeypatch):
    # Importing PyTorch's OpInfos freezes the flags.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    draws = []
    for mode in (True, False):
        debug.seed_all(7, mode)
        assert torch.are_deterministic_algorithms_enabled() == mode
        draws.append((torch.rand(1).item(), np.random.rand(), os.environ["PYTHONHASHSEED"]))
    assert draws[0] == draws[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"switch": "on"}, "switch is 'on'"),
        ({"mode": "everything"}, "use one of"),
        ({"mode": "range", "scope": ["a"]}, "takes 2 scope entries"),
        ({"mode": "list"}, "at least 1"),
        ({"mode": "list", "scope": "Torch_relu"}, "list of strings"),
        ({"scope": ["a"]}, "takes 0 scope entries"),
        ({"mode": "api_list"}, "non-empty api_list"),
        ({"mode": "acl", "scope": ["a"]}, "dump_config"),
        ({"dump_mode": "sideways"}, "dump_mode"),
        ({"max_bytes": -1}, "whole number"),
    ],
)
def test_bad_switches(tmp_path, arguments, words):
    debug.set_dump_path(tmp_path)
    debug.register_hook(Small(), debug.acc_cmp_dump)
    with pytest.raises(ValueError, match=words):
        debug.set_dump_switch(**{"switch": "ON", **arguments})


def test_bad_paths(tmp_path):
    with pytest.raises(debug.DumpError, match="absent is not a folder"):
        debug.set_dump_path(tmp_path / "absent")
    with pytest.raises(ValueError, match="dump_tag"):
        debug.set_dump_path(tmp_path, "../up")
    with pytest.raises(debug.DumpError, match=r"dump\.json sets dump_mode"):
        debug.register_hook(Small(), debug.acc_cmp_dump, **acl(tmp_path, dump_mode="some"))


@pytest.mark.parametrize(
    ("switch", "unmatched"),
    [
        ({"mode": "list", "scope": ["Functional_linear_0", "Functional_linaer"]}, "'Functional_linaer'"),
        ({"mode": "api_list", "api_list": ["Linear", "rellu"]}, "'rellu'"),
        ({"mode": "range", "scope": ["Functional_linear_1", "Functional_linear_0_f"]}, "'Functional_linear_0_f'"),
    ],
)
def test_a_name_that_matched_no_call_is_pointed_out(tmp_path, switch, unmatched):
    with pytest.warns(RuntimeWarning, match=f"No dumped call matched {unmatched}\\."):
        record(tmp_path, Small(), loss, **switch)


def test_settings_without_effect_are_pointed_out(tmp_path):
    debug.set_dump_path(tmp_path)
    with pytest.warns(RuntimeWarning, match="overflow_nums has no effect"):
        debug.register_hook(Small(), debug.acc_cmp_dump, overflow_nums=3)
    with pytest.warns(RuntimeWarning, match="nothing is checked"):
        debug.set_overflow_check_switch("ON")
    debug.set_dump_switch("ON")
    with pytest.warns(RuntimeWarning, match="ends the dump"):
        debug.set_dump_path(tmp_path, "next")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"dump": {"dump_path": "ops",}}', "is not JSON"),
        ('{"dump_path": "ops"}', "names no folder"),
        ('{"dump": {"dump_path": null}}', "names no folder"),
        ('{"dump": {"dump_path": ""}}', "names no folder"),
        ('{"dump": {"dump_path": "ops"}, "dump_mode": "all"}', "dump_mode outside"),
    ],
)
def test_a_bad_dump_config(tmp_path, text, words):
    (config := tmp_path / "dump.json").write_text(text)
    with pytest.raises(debug.DumpError, match=words):
        debug.register_hook(Small(), debug.acc_cmp_dump, dump_mode="acl", dump_config=config)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    debug.set_dump_path("~")
    record(tmp_path, Small(), loss, hook=acl(tmp_path, dump_path=" ~/ops "), mode="acl", scope=["Functional_linear_0"])
    assert "addmm" in dict(operators(tmp_path))


def per_sample_gradients(model):
    return torch.func.vmap(torch.func.grad(lambda x: model(x).tanh().sum()))(X).square().sum()


def with_a_large_graph(model):
    adjacency = torch.sparse_coo_tensor([[0], [1]], [2.0], (10**6, 10**6), check_invariants=True)
    return model(X).sum() * adjacency.coalesce().values().sum()


@pytest.mark.parametrize("step", [per_sample_gradients, with_a_large_graph])
def test_tensors_that_cannot_be_written_are_passed_over(tmp_path, step):
    model = nn.Linear(4, 4)
    (expected,) = torch.autograd.grad(step(model), model.weight)
    index = record(tmp_path, model, step)
    assert torch.equal(model.weight.grad, expected)
    assert np.array_equal(tensor(index, "Functional_linear_0_forward_input.1"), model.weight.detach())
