"""Hugging Face's Trainer, with accumulation and evaluation. The lines that are not stock are marked."""

import tempfile
from pydoc_data.topics import topics

import torch
from hardware import DEVICES
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

import fxplace

rows = torch.tensor(list("".join(topics.values()).encode()[: 96 * 32])).view(96, 32)
data = [{"input_ids": row, "labels": row} for row in rows]
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = AutoModelForCausalLM.from_config(config)
model.hf_device_map = {"first": 0, "last": 1}  # Added. Trainer neither moves nor wraps a model that has one.


class PlacedTrainer(Trainer):  # Added.
    compute_loss = fxplace.compile(Trainer.compute_loss, devices=DEVICES)


with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder, learning_rate=3e-3, gradient_accumulation_steps=2, eval_strategy="epoch", disable_tqdm=True
    )
    trainer = PlacedTrainer(model, settings, train_dataset=data[16:], eval_dataset=data[:16])
    trainer.train()
losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
