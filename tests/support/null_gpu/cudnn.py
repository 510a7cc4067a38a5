"""Blank results for the cuDNN ops whose C interface the null GPU does not imitate: attention and RNNs."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _attention(query, key, value, *_, **__):
    logsumexp = query.new_empty((*query.shape[:3], 1), dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return torch.empty_like(query), logsumexp, None, None, query.shape[2], key.shape[2], seed, offset, None


def _attention_backward(grad, query, key, value, *_, **__):
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def _flatten_weights(weights, *_):
    return weights[0].new_empty(sum(each.numel() for each in weights))


def _rnn(input, weights, stride, flat, hidden, cell, mode, width, projected, layers, first, dropout, train, both, *_):
    output = input.new_empty((*input.shape[:-1], (projected or width) * (1 + both)))
    cell = hidden.new_empty(0) if cell is None else torch.empty_like(cell)
    return output, torch.empty_like(hidden), cell, input.new_empty(0, dtype=torch.uint8), _flatten_weights(weights)


def _rnn_under_autocast(input, weights, stride, flat, hidden, cell, *rest):
    """torch's own asks cuDNN where each weight lies."""
    with torch.autocast("cuda", enabled=False):
        cell = cell if cell is None else cell.half()
        return torch._cudnn_rnn(
            input.half(), [each.half() for each in weights], stride, None, hidden.half(), cell, *rest
        )


def _rnn_backward(input, weights, stride, flat, hidden, cell, *_):
    cell = None if cell is None else torch.empty_like(cell)
    return torch.empty_like(input), torch.empty_like(hidden), cell, [torch.empty_like(each) for each in weights]


def install():
    _library.impl("_scaled_dot_product_cudnn_attention", _attention, "CUDA")
    _library.impl("_scaled_dot_product_cudnn_attention_backward", _attention_backward, "CUDA")
    _library.impl("_cudnn_rnn_flatten_weight", _flatten_weights, "CUDA")
    _library.impl("_cudnn_rnn", _rnn, "CUDA")
    _library.impl("_cudnn_rnn_backward", _rnn_backward, "CUDA")
    _library.impl("_cudnn_rnn", _rnn_under_autocast, "AutocastCUDA")
