"""Fine-tune the pretrained distilgpt2 on two devices, beside an eager copy whose losses it must follow.

Needs `transformers`, and downloads the model (350 MB) on first use.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from hardware import DEVICES, FIRST
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxplace

NAME, BATCH, LENGTH = "distilbert/distilgpt2", 4, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10)
steps = parser.parse_args().steps

text = torch.tensor(AutoTokenizer.from_pretrained(NAME)("".join(topics.values()), verbose=False).input_ids)
# With dropout on, the two runs would draw different masks.
model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()


def training_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


eager = training_step(copy.deepcopy(model).to(FIRST))
placed = fxplace.compile(
    training_step(model),
    devices=DEVICES,
    placement={"transformer": DEVICES[0], "lm_head": DEVICES[1]},
    microbatches=2,
)

torch.manual_seed(0)
print("step   eager  fxplace")
for number in range(steps):
    tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)].to(FIRST)
    expected, loss = eager(tokens).detach(), placed(tokens)
    print(f"{number:4}  {expected.item():.4f}   {loss.item():.4f}")
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
print(placed.plans[0])
print("The losses follow eager's.")
