"""Traces a call of torch's RNN ops as one `rnn_ops.forward` for each layer."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxplace.core import torch_compat
from fxplace.core.ops import rnn_ops

MODES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def trace_rnn(mode: str, *args: Any) -> tuple[Tensor, ...]:
    batch_sizes = None
    if isinstance(args[3], list | tuple):  # A packed sequence.
        batch_sizes, args = args[1], (args[0], *args[2:], False)
    input, hidden, weights, has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = args
    state, directions, each = list(hidden) if mode == "lstm" else [hidden], 1 + is_bidirectional, len(weights) // layers
    if torch.is_autocast_enabled(input.device.type) and input.dtype is not torch.float64:
        dtype = _dtype_under_autocast(mode, input.device, torch.get_autocast_dtype(input.device.type))
        input, state, weights = (
            input.to(dtype),
            [part.to(dtype) for part in state],
            [part.to(dtype) for part in weights],
        )
    output, finals = input.transpose(0, 1) if is_batch_first else input, []
    for layer in range(layers):
        if layer:
            output = torch.dropout(output, dropout, is_training)
        own_state = [part[layer * directions : (layer + 1) * directions] for part in state]
        tensors = (output, *own_state, *weights[layer * each : (layer + 1) * each])
        keeps_tape = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        output, *final = _Layer.apply((mode, has_biases, is_bidirectional, batch_sizes), keeps_tape, *tensors)  # type: ignore[no-untyped-call]
        finals.append(final)
    return output.transpose(0, 1) if is_batch_first else output, *map(torch.cat, zip(*finals, strict=True))


@functools.cache
def _dtype_under_autocast(mode: str, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Found by trying: it differs by device and by torch's version, and need not be autocast's own."""
    gates = {"lstm": 4, "gru": 3}.get(mode, 1)
    with torch_compat.outside_trace(), torch.no_grad(), torch_compat.switched(torch.backends.mkldnn, is_on=True):
        ones = torch.ones(1, 1, 1, device=device)
        weights = [torch.ones(gates, 1, device=device) for _ in range(2)]
        return rnn_ops.run_layer(ones, [ones] * (1 + (mode == "lstm")), weights, mode, False, False)[0].dtype


def _parts(mode: str, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    end = 3 if mode == "lstm" else 2
    return tensors[0], list(tensors[1:end]), list(tensors[end:])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: tuple[Any, ...], keeps_tape: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, tape = rnn_ops.forward(*_parts(settings[0], tensors), *settings, keeps_tape)
        context.settings = settings
        context.save_for_backward(tape, *tensors)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (tape, *tensors), settings = context.saved_tensors, context.settings
        if not torch.is_grad_enabled():
            return None, None, *rnn_ops.backward(list(grads), *_parts(settings[0], tensors), tape, *settings)
        # A second derivative needs the steps one by one.
        with torch_compat.switched(torch.backends.cudnn, is_on=False):
            results = rnn_ops.run_layer(*_parts(settings[0], tensors), *settings)
        found = iter(
            torch.autograd.grad(results, [each for each in tensors if each.requires_grad], grads, create_graph=True)
        )
        return None, None, *(next(found) if each.requires_grad else None for each in tensors)
