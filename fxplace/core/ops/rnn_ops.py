"""One layer of an RNN, LSTM or GRU as a single op, which runs torch's fused kernel: cuDNN's or oneDNN's.

Those kernels cannot be traced, since they need their weights' addresses and save data of unknown size. Unrolling them
would be slow to compile and to run, and would fix the sequence's length.

The forward keeps its own autograd graph on a small tensor, the tape. A tape that has been copied to another device has
lost it, and the backward then runs the forward again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.core import torch_compat

TAPE_OUTPUTS = 6
"""About how many times the size of its output a layer saves: four gates and two states."""
_SETTINGS = "str mode, bool has_biases, bool is_bidirectional, Tensor? batch_sizes"
_library = torch.library.Library("fxplace", "FRAGMENT")
_library.define(f"rnn(Tensor input, Tensor[] state, Tensor[] weights, {_SETTINGS}, bool keeps_tape) -> Tensor[]")
_library.define(
    f"rnn_backward(Tensor[] grads, Tensor input, Tensor[] state, Tensor[] weights, Tensor tape, {_SETTINGS})"
    " -> Tensor[]"
)
forward = torch.ops.fxplace.rnn.default
"""Returns the output, the final state, and the tape."""
backward = torch.ops.fxplace.rnn_backward.default
"""Returns the gradients of the input, the state and the weights."""


def is_tape(picked: fx.Node) -> bool:
    source: Any = picked.args[0]
    return source.target is forward and bool(picked.args[1] == len(source.meta["val"]) - 1)


def run_layer(
    input: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    mode: str,
    has_biases: bool,
    is_bidirectional: bool,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """torch's own op. The input has time first, or is the data of a packed sequence with `batch_sizes`."""
    op: Callable[..., tuple[Tensor, ...]] = getattr(torch, mode)
    if not input.is_cpu and not input.is_cuda and not input.is_meta:  # Another device may lack the fused cells.
        op = torch_compat.decomposition(
            getattr(getattr(torch.ops.aten, mode), "input" if batch_sizes is None else "data")
        )
    layer = (state if mode == "lstm" else state[0], weights, has_biases, 1, 0.0, True, is_bidirectional)
    output, *final = op(input, *layer, False) if batch_sizes is None else op(input, batch_sizes.cpu(), *layer)
    # The decomposition of torch 2.11 gives an LSTM's final state one dimension too many.
    return output, *(each.reshape(first.shape) for each, first in zip(final, state, strict=True))


def _recorded(
    input: Tensor, state: list[Tensor], weights: list[Tensor], *settings: Any
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    """The leaves and the results of a run under autograd."""
    mode, _, is_bidirectional, _ = settings
    with torch_compat.with_plain_dispatch(), torch.no_grad():
        weights = [each.detach() for each in weights]
        if torch_compat.packs_rnn_weights(input):
            weights = [each.clone() for each in weights]
            torch_compat.pack_rnn_weights(weights, mode, state[-1].shape[-1], is_bidirectional)
        leaves = [each.requires_grad_() for each in (input.detach(), *(each.detach() for each in state), *weights)]
        with torch.enable_grad():
            own_state = [each.contiguous() for each in leaves[1 : 1 + len(state)]]
            return leaves, run_layer(leaves[0], own_state, weights, *settings)


def _forward(input: Tensor, state: list[Tensor], weights: list[Tensor], *settings: Any) -> list[Tensor]:
    *layer, keeps_tape = settings
    leaves, results = _recorded(input, state, weights, *layer)
    tape = input.new_empty(1, dtype=torch.uint8)
    if keeps_tape:
        vars(tape)["recorded"] = leaves, results
    return [*(each.detach().contiguous() for each in results), tape]


def _backward(
    grads: list[Tensor], input: Tensor, state: list[Tensor], weights: list[Tensor], tape: Tensor, *layer: Any
) -> list[Tensor]:
    # cuDNN's backward overwrites what its forward saved, so a tape serves once.
    leaves, results = vars(tape).pop("recorded", None) or _recorded(input, state, weights, *layer)
    with torch_compat.with_plain_dispatch(), torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(results, leaves, grads)
    # The two biases may share one gradient, and a running sum writes to its first term.
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


def _fake_forward(input: Tensor, state: list[Tensor], *_: Any) -> list[Tensor]:
    output = input.new_empty((*input.shape[:-1], state[0].shape[0] * state[0].shape[2]))
    return [output, *(each.new_empty(each.shape) for each in state), input.new_empty(1, dtype=torch.uint8)]


def _fake_backward(
    grads: list[Tensor], input: Tensor, state: list[Tensor], weights: list[Tensor], *_: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (input, *state, *weights)]


for _name, _real, _fake in (("rnn", _forward, _fake_forward), ("rnn_backward", _backward, _fake_backward)):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxplace::{_name}", _fake, lib=_library)
