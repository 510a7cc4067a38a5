"""QLoRA on T5, under a budget that its unquantized weights would not fit, beside an eager copy.

Needs `transformers`, `peft` and `torchao`, and downloads the model (240 MB) on first use.
"""

import argparse
import copy
import random
from pydoc_data.topics import topics

import peft
import torch
from hardware import DEVICES, FIRST
from torch import nn
from torchao.quantization import to_nf4
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fxplace

NAME, BATCH, LENGTH, BUDGET = "google-t5/t5-small", 4, 24, 200 * 2**20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=8)
steps = parser.parse_args().steps

tokenizer = AutoTokenizer.from_pretrained(NAME)
paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 300]
random.Random(0).shuffle(paragraphs)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dropout_rate=0.0)
unquantized = sum(each.nbytes for each in model.parameters())
assert unquantized > BUDGET
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q", "v"])).train()
for name, module in model.named_modules():
    if type(module) is nn.Linear and ".block." in name and not module.weight.requires_grad:
        module.weight = nn.Parameter(to_nf4(module.weight.detach()), requires_grad=False)
eager_model = copy.deepcopy(model).to(FIRST)


def training_step(model):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)

    def step(start, continuation):
        optimizer.zero_grad()
        loss = model(input_ids=start, labels=continuation, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss

    return step


eager = training_step(eager_model)
placed = fxplace.compile(training_step(model), devices=DEVICES[:1], memory=BUDGET)

print("step   eager  fxplace")
for number in range(1, steps + 1):
    texts = [paragraphs.pop() for _ in range(BATCH)]
    tokens = tokenizer(texts, truncation=True, max_length=2 * LENGTH, return_tensors="pt").input_ids.to(FIRST)
    batch = [each.contiguous() for each in tokens.chunk(2, 1)]
    expected, loss = eager(*batch).detach(), placed(*batch)
    print(f"{number:4}  {expected.item():.4f}   {loss.item():.4f}")
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
print(placed.plans[-1])
print(f"The losses follow eager's. Unquantized, the weights alone take {unquantized / 2**20:.0f} MiB.")
