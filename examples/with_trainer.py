"""Hugging Face's Trainer, with accumulation and evaluation. The lines that are not stock are marked."""

import tempfile
from pydoc_data.topics import topics

import torch
from hardware import DEVICES
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

from fxplace.trainers.transformers import place  # Added.

rows = torch.tensor(list("".join(topics.values()).encode()[: 96 * 32])).view(96, 32)
data = [{"input_ids": row, "labels": row} for row in rows]
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = AutoModelForCausalLM.from_config(config)

with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder, learning_rate=3e-3, gradient_accumulation_steps=2, eval_strategy="epoch", disable_tqdm=True
    )
    trainer = Trainer(model, settings, train_dataset=data[16:], eval_dataset=data[:16])
    place(trainer, devices=DEVICES)  # Added.
    trainer.train()
losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
