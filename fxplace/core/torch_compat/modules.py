"""Modules."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MODULE_CALL = "_compiled_call_impl"
"""What calling a module calls, if it is set. Copies and pickles of the module leave it out."""
BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm
PACK, PAD = torch._pack_padded_sequence, torch._pad_packed_sequence
PACKED_FIELDS = (torch.nn.utils.rnn, "_packed_sequence_init_args")


def own_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its `forward`, with its hooks."""
    return module._call_impl


def own_parameters(module: torch.nn.Module) -> list[Tensor]:
    """It may be one whose `__init__` has not run."""
    table = vars(module).get("_parameters")
    return [each for each in table.values() if each is not None] if isinstance(table, dict) else []


def with_own_buffers(attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's attributes, for `put_buffers`."""
    buffers = attributes.get("_buffers")
    return attributes | {"_buffers": dict(buffers) if isinstance(buffers, dict) else {}}


def put_buffers(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    if isinstance(module._buffers, dict):
        for name in module._buffers.keys() - attributes["_buffers"].keys():
            del module._buffers[name]
        module._buffers.update(attributes["_buffers"])


def state_dict_hooks(module: Any) -> list[Any]:
    return list(module._state_dict_hooks.values())


def check_batch_norm_input(module: Any, input: Tensor) -> None:
    module._check_input_dim(input)


def packs_rnn_weights(input: Tensor) -> bool:
    """ROCm's MIOpen accepts the same inputs as cuDNN, and takes its weights as they are."""
    return bool(torch.backends.cudnn.is_acceptable(input) and torch._use_cudnn_rnn_flatten_weight())


def pack_rnn_weights(weights: list[Tensor], mode: str, width: int, is_bidirectional: bool) -> None:
    """Make the weights of one layer views of one buffer, as cuDNN wants them."""
    cudnn = importlib.import_module("torch.backends.cudnn.rnn")
    stride, projected = len(weights) // (1 + is_bidirectional), weights[1].shape[1]
    sizes = (weights[0].shape[1], cudnn.get_cudnn_mode(mode.upper()), width, projected * (projected != width))
    torch._cudnn_rnn_flatten_weight(weights, stride, *sizes, 1, False, is_bidirectional)
