"""Fine-tunes distilgpt2 with TRL and LoRA, on one process or several. The lines that are not stock are marked.

torchrun --standalone --nproc-per-node 2 examples/with_trl.py
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from fxplace.trainers.transformers import place  # Added.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()

paragraphs = [each for text in topics.values() for each in text.split("\n\n") if len(each) > 300]
with tempfile.TemporaryDirectory() as folder:
    settings = SFTConfig(
        folder,
        max_steps=arguments.steps,
        max_length=32,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    )
    trainer = SFTTrainer(
        arguments.model,
        args=settings,
        train_dataset=Dataset.from_dict({"text": paragraphs[:256]}),
        peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
    )
    place(trainer)  # Added.
    trainer.train()
if trainer.is_world_process_zero():
    for entry in trainer.state.log_history[:-1]:
        print(f"step {entry['step']:4}   loss {entry['loss']:.4f}")
