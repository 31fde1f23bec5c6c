import json
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from luciola.bench import BenchError
from luciola.bench._source import Source
from luciola.bench._workload import load_workload, loss_of

ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BERT = ENCODER | {"vocab_size": 50, "max_position_embeddings": 16}
GPT2 = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}
BART = {"vocab_size": 50, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}


def saved(folder, name, settings):
    architecture = getattr(hf, name)
    architecture(architecture.config_class(**settings)).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize(
    ("name", "settings", "has_loss"),
    [
        ("GPT2LMHeadModel", GPT2, True),
        ("GPT2ForSequenceClassification", GPT2, True),
        ("BertForMaskedLM", BERT, True),
        ("BertForSequenceClassification", BERT | {"num_labels": 1}, True),
        ("BertForSequenceClassification", BERT | {"problem_type": "multi_label_classification"}, True),
        ("BertForTokenClassification", BERT, True),
        ("BertForQuestionAnswering", BERT, False),
        ("RobertaModel", BERT, False),
        ("T5ForConditionalGeneration", T5, True),
        ("T5Model", T5, False),
        ("T5EncoderModel", T5, False),
        ("BartForSequenceClassification", BART, True),
        ("ResNetForImageClassification", RESNET, True),
        ("ViTModel", ENCODER | {"image_size": 32}, False),
    ],
)
def test_a_pretrained_model_gets_a_batch_that_trains_it(tmp_path, name, settings, has_loss):
    workload = load_workload(Source(saved(tmp_path, name, settings), batch_size=3))
    assert type(workload.model).__name__ == name
    assert workload.model.training
    assert {len(tensor) for tensor in workload.kwargs.values()} == {3}
    output = workload.model(**workload.kwargs)
    assert ("loss" in output) == has_loss
    loss_of(output).backward()
    assert next(workload.model.parameters()).grad.norm() > 0


def test_a_length_is_used_or_refused(tmp_path):
    text = saved(tmp_path / "text", "RobertaModel", BERT)
    assert load_workload(Source(text, length=5)).describe_batch() == "input_ids [2, 5]"
    with pytest.raises(BenchError, match="at most 14 tokens"):
        load_workload(Source(text, length=15))
    with pytest.raises(BenchError, match="takes images"):
        load_workload(Source(saved(tmp_path / "image", "ResNetModel", RESNET), length=5))


def test_a_model_that_needs_another_kind_of_batch_is_refused(tmp_path):
    with pytest.raises(BenchError, match="not for ASTModel"):
        load_workload(Source(saved(tmp_path, "ASTModel", ENCODER)))


def test_code_in_a_model_folder_never_runs(tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config", "AutoModel": "homemade.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(BenchError, match="code of its own"):
        load_workload(Source(f"hf:{tmp_path}"))
    assert not (tmp_path / "ran").exists()


def test_a_missing_folder_or_extra_is_named(tmp_path, monkeypatch):
    with pytest.raises(BenchError, match="no folder"):
        load_workload(Source(f"hf:{tmp_path / 'absent'}"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(BenchError, match=r'the package transformers.*pip install "\.\[hf\]"'):
        Source(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("nn.Linear(2, 2)", "it returned Linear"),
        ("torch.ones(2), nn.Linear(2, 2)", r"it returned \(Tensor, Linear\)"),
        ("nn.Linear(2, 2, device='meta'), torch.ones(2)", "a tensor on meta"),
        ("nn.LazyLinear(2), torch.ones(2)", "lazy parameters"),
    ],
)
def test_a_function_must_return_a_model_and_a_batch(tmp_path, monkeypatch, body, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    file = tmp_path / "returns_wrongly.py"
    file.write_text(f"import torch\nfrom torch import nn\ndef build():\n    return {body}")
    with pytest.raises(BenchError, match=message):
        load_workload(Source(f"{file}:build"))
    with pytest.raises(BenchError, match=r"no function 'other'; it defines build$"):
        load_workload(Source(f"{file}:other"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss, other: loss,
        lambda loss, other: (loss, other),
        lambda loss, other: {"logits": other, "loss": loss},
        lambda loss, other: SimpleNamespace(logits=other, loss=loss),
    ],
)
def test_the_models_own_loss_is_used(wrap):
    x = torch.randn(3, requires_grad=True)
    assert loss_of(wrap(x.sum(), x * 2)) == x.sum()


def test_other_outputs_are_reduced_without_cancelling_their_gradient():
    @dataclass
    class Output:
        probabilities: torch.Tensor
        rest: dict

    x, y = torch.randn(2, 4, 64).unbind()
    loss_of(Output(x.requires_grad_().softmax(-1), {"y": y.requires_grad_(), "index": x.argmax()})).backward()
    assert min(x.grad.norm(), y.grad.norm()) > 1e-3
    with pytest.raises(BenchError, match="requires a gradient"):
        loss_of(x.argmax())
