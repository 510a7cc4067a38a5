"""Fine-tune distilgpt2 on two devices, with evaluation and `generate` between steps, beside an eager copy.

Needs `transformers`, and downloads the model (350 MB) on first use.
"""

import argparse
import copy
import random
from pydoc_data.topics import topics

import torch
from hardware import DEVICES, FIRST
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import fxplace

NAME, BATCH, LONGEST = "distilbert/distilgpt2", 4, 96

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=12)
steps = parser.parse_args().steps

tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 80]
random.Random(0).shuffle(paragraphs)
# With dropout on, the two runs would draw different masks. On a GPU, transformers would download kernels too.
without_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
model = AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False, **without_dropout).train()
eager_model = copy.deepcopy(model).to(FIRST)


def next_batch():
    """It is as long as its longest paragraph."""
    return collate([tokenizer(paragraphs.pop(), truncation=True, max_length=LONGEST) for _ in range(BATCH)]).to(FIRST)


def training_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


@torch.no_grad()
def evaluate(model):
    """Plain PyTorch, which needs no change although the model is spread over the devices."""
    model.eval()
    loss = model(**held_out).loss
    prompt = tokenizer("A class definition", return_tensors="pt").to(FIRST)
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    model.train()
    return loss, tokenizer.decode(tokens[0])


held_out = next_batch()
eager = training_step(eager_model)
placed = fxplace.compile(
    training_step(model),
    devices=DEVICES,
    placement={"*": DEVICES[0], "transformer.h.0-4": DEVICES[1]},
    microbatches=2,
)

print("step  length   eager  fxplace")
for number in range(1, steps + 1):
    batch = next_batch()
    expected, loss = eager(batch).detach(), placed(batch)
    print(f"{number:4}  {batch['input_ids'].shape[1]:6}  {expected.item():.4f}   {loss.item():.4f}")
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
    if number % max(1, steps // 2) == 0:
        loss, text = evaluate(model)
        print(f"held-out loss {loss.item():.4f}, and it writes: {text!r}")
        torch.testing.assert_close(loss, evaluate(eager_model)[0], rtol=1e-3, atol=0)
print(placed.plans[-1])
print("The losses follow eager's.")
