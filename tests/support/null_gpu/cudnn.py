"""The cuDNN ops whose C interface the driver does not imitate: attention, and RNNs."""

import functools
import importlib

import torch

_library = torch.library.Library("aten", "IMPL")
_RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def _attention(query, key, value, bias, with_logsumexp, dropout=0.0, *_, **__):
    """It only allocates. The values are those of the other kinds of attention."""
    if dropout:
        query.new_empty(1).uniform_()  # The real kernel moves the generator on.
    order = sorted(range(4), key=lambda dim: -query.stride(dim))
    output = torch.empty_permuted((*query.shape[:3], value.shape[3]), order, dtype=query.dtype, device=query.device)
    logsumexp = query.new_empty((*query.shape[:3], 1), dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return output, logsumexp, None, None, query.shape[2], key.shape[2], seed, offset, None


def _attention_backward(grad, query, key, value, *_, **__):
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def _flatten_weights(weights, *_):
    return weights[0].new_empty(sum(each.numel() for each in weights))


def _under_autograd():
    key, keys = torch.DispatchKey, torch._C.DispatchKeySet
    included, excluded = keys(key.BackendSelect).add(key.ADInplaceOrView), keys(key.AutocastCUDA).add(key.AutocastCPU)
    return torch._C._ForceDispatchKeyGuard(included, excluded)


def _rnn(input, weights, stride, flat, hidden, cell, mode, width, projected, layers, is_batch_first, *settings):
    """torch's decomposition, into other CUDA ops. Their autograd graph is what cuDNN would keep in its reserve."""
    dropout, is_training, is_bidirectional, batch_sizes, _ = settings
    op = getattr(getattr(torch.ops.aten, _RNN_MODES[mode]), "data" if batch_sizes else "input")
    decomposed = importlib.import_module("torch._decomp").decomposition_table[op]
    with _under_autograd(), torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in (input, hidden, cell, *weights) if each is not None]
        state = leaves[1] if cell is None else leaves[1:3]
        layout = (state, leaves[-len(weights) :], stride >= 4, layers, dropout, is_training, is_bidirectional)
        results = decomposed(leaves[0], *((batch_sizes, *layout) if batch_sizes else (*layout, is_batch_first)))
    reserve = input.new_empty(1, dtype=torch.uint8)
    reserve.untyped_storage().tape = results, leaves
    output, hidden, cell = [*(each.detach().clone() for each in results), hidden.new_empty(0)][:3]
    return output, hidden, cell, reserve, input.new_empty(0)


def _rnn_backward(input, weights, stride, flat, hidden, cell, output, *rest):
    results, leaves = rest[-2].untyped_storage().tape
    grads = [torch.zeros_like(result) if grad is None else grad for result, grad in zip(results, rest, strict=False)]
    with _under_autograd(), torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(results, leaves, grads, retain_graph=True)
    return found[0], found[1], None if cell is None else found[2], list(found[-len(weights) :])


def _rnn_under_autocast(input, weights, stride, flat, hidden, cell, *rest):
    """torch's own asks cuDNN where each weight lies."""
    with torch.autocast("cuda", enabled=False):
        cell = cell if cell is None else cell.half()
        return torch._cudnn_rnn(
            input.half(), [each.half() for each in weights], stride, None, hidden.half(), cell, *rest
        )


@functools.cache
def install():
    _library.impl("_scaled_dot_product_cudnn_attention", _attention, "CUDA")
    _library.impl("_scaled_dot_product_cudnn_attention_backward", _attention_backward, "CUDA")
    _library.impl("_cudnn_rnn_flatten_weight", _flatten_weights, "CUDA")
    _library.impl("_cudnn_rnn", _rnn, "CUDA")
    _library.impl("_cudnn_rnn_backward", _rnn_backward, "CUDA")
    _library.impl("_cudnn_rnn", _rnn_under_autocast, "AutocastCUDA")
