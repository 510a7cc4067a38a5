"""A whole fine-tune of MiniLM on real text, compile time included, against eager and `torch.compile`.

The contenders take each batch in turns, so that all meet the same drift of the machine. Caches start empty.
"""

import argparse
import functools
import json
import os
import random
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from contenders import FIRST, PAIR
from rounds import as_text, environment, seconds_per_call, speedup
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fxplace

NAME, BATCH, LONGEST = "sentence-transformers/all-MiniLM-L6-v2", 16, 128


def batches(count):
    """The task is to tell a paragraph's topic. Each batch is as the tokenizer pads it."""
    tokenizer, chance = AutoTokenizer.from_pretrained(NAME), random.Random(0)
    paragraphs = [
        (part, label) for label, text in enumerate(topics.values()) for part in text.split("\n\n") if part.strip()
    ]
    for _ in range(count):
        texts, labels = zip(*chance.sample(paragraphs, BATCH), strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
        yield batch.to(FIRST), torch.tensor(labels, device=FIRST)


def training_step(wrap=lambda model: model, **settings):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(topics), **settings)
    optimizer, forward = torch.optim.AdamW(model.to(FIRST).train().parameters(), lr=5e-5), wrap(model)

    def step(batch, labels):
        optimizer.zero_grad()
        loss = forward(**batch, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


CONTENDERS = {
    "eager": training_step,
    "torch.compile": lambda: training_step(functools.partial(torch.compile, dynamic=True)),
    "fxplace": lambda: fxplace.compile(training_step(), devices=PAIR),
}


def run(names, count):
    steps = {name: CONTENDERS[name]() for name in names}
    seconds, losses, lengths = {name: [] for name in names}, {name: [] for name in names}, []
    for number, (batch, labels) in enumerate(batches(count)):
        lengths.append(batch["input_ids"].shape[1])
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            work = lambda: losses[name].append(steps[name](batch, labels).item())  # noqa: B023, E731
            seconds[name].append(seconds_per_call(work))
        print(number, lengths[-1], *(f"{name} {seconds[name][-1]:.2f} s" for name in names), flush=True)
    return {"seconds": seconds, "losses": losses, "lengths": lengths, "plans": list(map(str, steps["fxplace"].plans))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--against", nargs="+", choices=["eager", "torch.compile"], default=["eager", "torch.compile"])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "whole-run.json")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FXPLACE_CACHE=f"{folder}/fxplace", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        report = run([*arguments.against, "fxplace"], arguments.steps)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps({"environment": environment(), **report}))
    seconds, warm = report["seconds"], slice(arguments.steps // 10, None)
    print(*report["plans"], f"{len(set(report['lengths']))} different lengths", sep="\n\n")
    for name, times in seconds.items():
        print(f"{name}: {sum(times):.0f} s, last losses {statistics.mean(report['losses'][name][-20:]):.2f}")
    for name in arguments.against:
        whole, once_warm = (
            sum(seconds[name]) / sum(seconds["fxplace"]),
            speedup(seconds["fxplace"][warm], seconds[name][warm]),
        )
        print(f"fxplace over {name}: {whole:.2f}x over the run, {as_text(once_warm)} once warm")


if __name__ == "__main__":
    main()
