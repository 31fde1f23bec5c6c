"""Fine-tune a language model on Python's reference manual with the Hugging Face Trainer. Needs `accelerate` too."""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import luciola

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--length", type=int, default=256)
arguments = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(arguments.model)("\n".join(topics.values()), verbose=False).input_ids
rows = torch.tensor(tokens).unfold(0, arguments.length, arguments.length)
model = AutoModelForCausalLM.from_pretrained(arguments.model).train()

model = luciola.optimize(model)  # the only line that Luciola needs

with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(folder, per_device_train_batch_size=2, max_steps=arguments.steps, save_strategy="no")
    result = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()

batch = rows[:2].to(model.device)
kept = luciola.explain(model, batch, labels=batch)
print(f"Loss {result.training_loss:.2f}, with {kept.bytes_before / kept.bytes_after:.1f}x less kept for backward")
