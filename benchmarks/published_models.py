"""The steps of the published runs that use transformers' own models, in bf16 on `meta`."""

import torch
import torch.nn.functional as F

_FIELDS = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "intermediate_size": "ffn",
    "vocab_size": "vocab",
    "num_experts": "experts",
    "num_experts_per_tok": "top_k",
    "moe_intermediate_size": "expert_ffn",
    "head_dim": "head_dim",
}


def architecture_of(row):
    name = row["model"].lower()
    return "llama" if "llama" in name else "qwen3_moe" if "qwen3" in name and row["experts"] else None


def language_model_step(row, rows):
    """A step with fused AdamW, and its arguments."""
    import transformers

    sizes = {name: int(row[column]) for name, column in _FIELDS.items() if row[column]}
    config = transformers.AutoConfig.for_model(architecture_of(row), **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        if row["lora_rank"]:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=int(row["lora_rank"]), target_modules="all-linear"))
    model.bfloat16().train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, [torch.zeros(rows, int(row["seq"]), dtype=torch.long)]


def head_step(row, rows):
    """The head and the loss alone, as Liger's benchmark writes them in plain torch: no optimizer, and no upcast."""
    shape = rows, int(row["seq"])
    with torch.device("meta"):
        head = torch.nn.Linear(int(row["hidden"]), int(row["vocab"]), bias=False, dtype=torch.bfloat16)
        # A parameter lives on the GPU, as the run's hidden states do. An argument would come from the host.
        hidden = torch.nn.Parameter(torch.empty(*shape, head.in_features, dtype=torch.bfloat16))

    def step(labels):
        loss = F.cross_entropy(head(hidden).flatten(0, 1), labels.flatten())
        loss.backward()
        return loss

    return step, [torch.zeros(shape, dtype=torch.long)]
