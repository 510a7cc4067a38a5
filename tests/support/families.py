"""One-layer models of transformers' families, from their configs, with batches of any size."""

import numpy as np
import torch
import transformers

from tests.support import zoo

_TEXT = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_PATCHES = {key: _TEXT[key] for key in _TEXT.keys() - {"vocab_size"}} | {"image_size": 8, "patch_size": 4}
_BOTH_SIDES = {"d_model": 16, "dropout": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
_SEQ2SEQ = _BOTH_SIDES | {"vocab_size": 40, "pad_token_id": 0, "decoder_start_token_id": 1}
_T5 = {
    "vocab_size": 40,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 16,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
_WAVES = _TEXT | {"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (4,), "num_conv_pos_embeddings": 4}
_WAVES |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.3, "mask_time_length": 2, "layerdrop": 0.0}
_STAGES = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
_IMAGE_TOKEN = 39
_MAMBA = {"vocab_size": 40, "hidden_size": 8, "state_size": 2, "num_hidden_layers": 1, "conv_kernel": 2}

CONFIGS = {
    "CausalLM": {
        **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "olmo2"), _DECODER),
        **dict.fromkeys(("granite", "stablelm", "starcoder2", "cohere"), _DECODER),
        "gpt_neox": _TEXT,
        "gpt2": {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2},
        "bloom": {"vocab_size": 40, "hidden_size": 16, "n_layer": 1, "n_head": 2},
        "opt": _TEXT | {"ffn_dim": 16, "word_embed_proj_dim": 16, "dropout": 0.0},
        "mixtral": _EXPERTS | {"num_local_experts": 3},
        "qwen3_moe": _EXPERTS | {"num_experts": 3},
        "olmoe": _EXPERTS | {"num_experts": 3},
        "lfm2": _DECODER | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
        "mamba": _MAMBA,
    },
    "MaskedLM": {
        **dict.fromkeys(("bert", "deberta-v2"), _TEXT),
        **dict.fromkeys(("electra", "albert"), _TEXT | {"embedding_size": 8}),
        "distilbert": {"vocab_size": 40, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
    },
    "Seq2SeqLM": {"t5": _T5, "bart": _SEQ2SEQ, "marian": _SEQ2SEQ},
    "ImageClassification": {
        "vit": _PATCHES,
        "resnet": _STAGES,
        "convnext": {"num_stages": 1, "hidden_sizes": [4], "depths": [1]},
    },
    "ObjectDetection": {
        "yolos": _PATCHES | {"image_size": [8, 8], "num_detection_tokens": 4, "use_mid_position_embeddings": False},
        "detr": _BOTH_SIDES | {"num_queries": 4, "backbone_config": {"model_type": "resnet", **_STAGES}},
    },
    "CTC": dict.fromkeys(("wav2vec2", "hubert"), _WAVES),
    "SpeechSeq2Seq": {"whisper": _SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 4}},
    "ImageTextToText": {
        "llava": {
            "text_config": {"model_type": "llama", **_DECODER},
            "vision_config": {"model_type": "clip_vision_model", **_PATCHES},
            "image_token_index": _IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
        "qwen2_vl": {
            "text_config": _DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            "vision_config": {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 1, "patch_size": 2},
            "image_token_id": _IMAGE_TOKEN,
            "vision_start_token_id": _IMAGE_TOKEN - 1,
        },
    },
}
TASKS = {name: task for task, configs in CONFIGS.items() for name in configs}
NAMES = list(TASKS)


def model(name):
    settings = {key: dict(each) if isinstance(each, dict) else each for key, each in CONFIGS[TASKS[name]][name].items()}
    config = transformers.AutoConfig.for_model(name, **settings)
    return zoo.without_dropout(getattr(transformers, f"AutoModelFor{TASKS[name]}").from_config(config).train())


def seed(_, call):
    """SpecAugment draws from NumPy."""
    np.random.seed(call)


def batch(name, rows, length):
    task, ids = TASKS[name], torch.randint(3, _IMAGE_TOKEN - 1, (rows, length))
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
    text = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    images = {"pixel_values": torch.randn(rows, 3, 8, 8)}
    if task == "ImageClassification":
        return images | {"labels": ids[:, 0] % 2}
    if task == "ObjectDetection":
        boxes = [0.2 + 0.3 * torch.rand(1 + row, 4) for row in range(rows)]
        return images | {"labels": [{"boxes": each, "class_labels": (9 * each[:, 0]).long() % 2} for each in boxes]}
    if task == "CTC":
        return {"input_values": torch.randn(rows, 5 * length), "labels": ids[:, :3]}
    if task == "SpeechSeq2Seq":
        return {"input_features": torch.randn(rows, 4, 8), "labels": ids}
    if name == "llava":
        return text | images | {"input_ids": ids.index_fill(1, torch.arange(4), _IMAGE_TOKEN)}
    if name == "qwen2_vl":
        ids[:, 0], ids[:, 1:3] = _IMAGE_TOKEN - 1, _IMAGE_TOKEN
        grids = {"image_grid_thw": torch.tensor([[1, 2, 4]] * rows), "mm_token_type_ids": (ids == _IMAGE_TOKEN).int()}
        return text | grids | {"pixel_values": torch.randn(8 * rows, 24)}
    return text
