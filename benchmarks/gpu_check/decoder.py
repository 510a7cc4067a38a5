"""What one GPU can show of fxplace's worth: Llama-3.2-1B's shape in bf16, built from its config."""

import functools
import statistics

import torch

import fxplace
from benchmarks.llamas import SHAPES
from benchmarks.rounds import interleave, speedup
from tests.support import null_gpu

_ROUNDS = 5
_REHEARSAL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
"""For the host, and for the null GPU when it computes."""


class Decoder:
    """Every contender trains the same model, so that all fit the GPU at once."""

    def __init__(self, device):
        from transformers import LlamaConfig, LlamaForCausalLM

        self.device, self.is_gpu = device, device.startswith("cuda")
        self.is_whole = self.is_gpu and not null_gpu.HAS_VALUES
        config = LlamaConfig(**(SHAPES["1B"] if self.is_whole else _REHEARSAL), use_cache=False)
        with torch.device(device):
            self.model = LlamaForCausalLM(config).to(torch.bfloat16).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        is_large = self.is_whole and torch.cuda.get_device_properties(device).total_memory > 60 * 2**30
        self.tokens = torch.randint(config.vocab_size, (8 if is_large else 2, 1024 if self.is_whole else 32)).to(device)
        self.weight_bytes = sum(each.nbytes for each in self.model.parameters())

    def step(self, model=None):
        model = self.model if model is None else model

        def step(tokens):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss.detach()

        return step

    def check(self, step):
        if null_gpu.HAS_VALUES or not null_gpu.IS_LOADED:
            fxplace.check(step, (self.tokens,))

    def time(self, steps):
        return interleave({name: functools.partial(step, self.tokens) for name, step in steps.items()}, _ROUNDS)

    def peak_reserved(self, step):
        """Of a warm call."""
        step(self.tokens)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        step(self.tokens)
        return torch.cuda.max_memory_reserved(self.device)


def figures(times, own, plan):
    medians = {name: statistics.median(each) for name, each in times.items()}
    return {
        "milliseconds": {name: 1000 * seconds for name, seconds in medians.items()},
        "speedups": {f"{own} / {peer}": speedup(times[own], times[peer]) for peer in times if peer != own},
        "predicted over measured": plan.step_time / medians[own],
        "plan": str(plan).splitlines(),
    }


def against_eager(device):
    decoder = Decoder(device)
    placed = fxplace.compile(decoder.step(), devices=[device])
    times = decoder.time({"eager": decoder.step(), "aten": placed})
    decoder.check(placed)
    return figures(times, "aten", placed.plans[-1])


def against_torch_compile(device):
    decoder = Decoder(device)
    placed = fxplace.compile(decoder.step(), devices=[device], backend="inductor")
    peers = {"eager": decoder.step(), "torch.compile": decoder.step(torch.compile(decoder.model))}
    return figures(decoder.time({**peers, "inductor": placed}), "inductor", placed.plans[-1])


def under_a_budget(device):
    """Two thirds of what eager reserves beyond the weights, their gradients and Adam's moments."""
    decoder = Decoder(device)
    if not decoder.is_gpu:
        return {"status": "skipped", "error": "it needs a GPU's allocator"}
    unbounded, state = decoder.peak_reserved(decoder.step()), 4 * decoder.weight_bytes
    budget = state + 2 * (unbounded - state) // 3
    placed = fxplace.compile(decoder.step(), devices=[device], memory=budget)
    reserved = decoder.peak_reserved(placed)
    assert reserved <= budget or not decoder.is_whole, (reserved, budget)  # A rehearsal is all workspaces.
    times = decoder.time({"eager, with no budget": decoder.step(), "aten": placed})
    decoder.check(placed)
    memory = {"eager reserves": unbounded, "budget": budget, "reserved": reserved}
    return memory | figures(times, "aten", placed.plans[-1])


def with_weights_on_the_host(device):
    """The budget is less than the weights, their gradients and Adam's moments take."""
    decoder = Decoder(device)
    if not decoder.is_gpu:
        return {"status": "skipped", "error": "it needs a GPU beside the host"}
    budget, rules = 3 * decoder.weight_bytes, {"*:forward": device, "*:backward": device}
    placed = fxplace.compile(decoder.step(), devices=[device, "cpu"], placement=rules, memory={device: budget})
    reserved = decoder.peak_reserved(placed)
    assert any(each.is_cpu for each in decoder.model.parameters())
    assert reserved <= budget or not decoder.is_whole, (reserved, budget)
    times = decoder.time({"aten": placed})
    decoder.check(placed)
    return {"budget": budget, "reserved": reserved} | figures(times, "aten", placed.plans[-1])


def inductors_values(device):
    decoder = Decoder(device)
    decoder.check(fxplace.compile(decoder.step(), devices=[device], backend="inductor", microbatches=2))
    return {}
