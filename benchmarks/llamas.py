"""Llama's shapes, with no weights, for planning on GPUs that this machine lacks."""

import torch

SHAPES = {
    "7B": {},  # The defaults.
    "70B": {  # Llama-3-70B.
        "vocab_size": 128256,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
    "1B": {  # Llama-3.2-1B.
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
}


def gpus(count):
    return [f"cuda:{index}" for index in range(count)]


def llama_step(shape, rows, length=2048):
    """A training step in bf16 on `meta`, and its batch."""
    from transformers import LlamaConfig, LlamaForCausalLM  # `gpu_check` takes the shapes where it may be missing.

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SHAPES[shape], use_cache=False)).to(torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss

    return step, torch.zeros(rows, length, dtype=torch.long)
