"""Does training end where PyTorch's does? Losses under each option, beside PyTorch's own spread over seeds.

python benchmarks/convergence.py text     fine-tunes distilbert/distilgpt2 on Python's reference manual (downloads it)
python benchmarks/convergence.py images   trains a small CNN on the UCI handwritten digits that scikit-learn ships
"""

import copy
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from timing import print_header, print_row
from torch import nn

import luciola

SEEDS = range(3)
VARIANTS = [None, {}, {"memory_budget": 0.1}, {"saved_bits": 4}]


@dataclass
class Task:
    model: nn.Module
    loss: Callable[[nn.Module, torch.Tensor], torch.Tensor]  # of the samples at these indices
    samples: int
    held_out: int  # the last ones
    batch: int
    steps: int
    learning_rate: float


def text() -> Task:
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // 128 * 128]).view(-1, 128)
    rows = rows[torch.randperm(len(rows))]

    def loss(model: nn.Module, indices: torch.Tensor) -> torch.Tensor:
        batch = rows[indices]
        if model.dtype == torch.float64:  # its own loss would narrow the logits
            return F.cross_entropy(model(batch, use_cache=False).logits[:, :-1].mT, batch[:, 1:])
        return model(batch, labels=batch, use_cache=False).loss

    return Task(model, loss, len(rows), 8, 1, 50, 5e-5)


def images() -> Task:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pictures = F.interpolate(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, scale_factor=2)
    labels = torch.tensor(digits.target)
    layers: list[nn.Module] = []
    for inputs, outputs, pools in [(1, 16, False), (16, 32, True), (32, 32, False), (32, 64, True)]:
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            *[nn.MaxPool2d(2)] * pools,
        ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))

    def loss(model: nn.Module, indices: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(pictures[indices].to(model[0].weight.dtype)), labels[indices])

    return Task(model, loss, len(labels), 360, 64, 200, 1e-3)


def train(task: Task, options: dict | None, seed: int, dtype=torch.float32) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The first gradient, each step's loss, and the loss on held-out samples at the end."""
    torch.manual_seed(seed)
    model = copy.deepcopy(task.model).to(dtype).train()
    model = model if options is None else luciola.optimize(model, **options)
    optimizer, losses = torch.optim.AdamW(model.parameters(), task.learning_rate, fused=True), []
    for indices in torch.randint(task.samples - task.held_out, (task.steps, task.batch)):
        optimizer.zero_grad()
        loss = task.loss(model, indices)
        loss.backward()
        if not losses:
            gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        final = task.loss(model.eval(), torch.arange(task.samples - task.held_out, task.samples))
    return gradient, torch.tensor(losses), final.item()


def main() -> None:
    tasks = {"text": text, "images": images}
    if len(sys.argv) != 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    torch.manual_seed(0)
    task = tasks[sys.argv[1]]()
    true_gradient, true_losses, _ = train(task, None, SEEDS[0], torch.float64)
    print_header("Variant", "First gradient's error", "Loss gap to fp64", "To PyTorch", "Held-out loss by seed", "Mean")
    for options in VARIANTS:
        is_exact = options is not None and "saved_bits" not in options
        gradient, losses, final = train(task, options, SEEDS[0])
        finals = [final, *(train(task, options, seed)[2] for seed in SEEDS[1:] if not is_exact)]
        if options is None:
            their_losses = losses
        print_row(
            "PyTorch" if options is None else ", ".join(f"`{k}={v}`" for k, v in options.items()) or "default",
            f"{(gradient - true_gradient).norm() / true_gradient.norm():.1e}",
            f"{(losses - true_losses).abs().max():.1e}",
            f"{(losses - their_losses).abs().max():.1e}",
            ", ".join(f"{final:.4f}" for final in finals),
            "-" if is_exact else f"{statistics.mean(finals):.4f}",
        )


if __name__ == "__main__":
    main()
