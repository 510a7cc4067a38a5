"""Casting rules for `torch.autocast("sim")`: CUDA's rules for the common ops, without its cache of cast weights."""

import torch

_KEY = "AutocastPrivateUse1"
_KEY_SET = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

_LOW_PRECISION = """
    addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution einsum gru_cell linear lstm_cell matmul mm mv prelu
    scaled_dot_product_attention
"""
_FULL_PRECISION = """
    binary_cross_entropy_with_logits cdist cosine_similarity cumprod cumsum exp expm1 group_norm huber_loss kl_div
    l1_loss layer_norm log log10 log1p log2 log_softmax.int logsumexp mse_loss native_layer_norm nll_loss nll_loss2d
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod reciprocal rsqrt smooth_l1_loss softmax.int softplus sum
    sum.dim_IntList
"""
_WIDEST_INPUT = "addcdiv addcmul atan2 bilinear dot grid_sampler index_put scatter_add tensordot"


def _is_castable(value) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == "sim"
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _cast(value, dtype):
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_castable(value) else value


def _low_precision(args):
    return torch.get_autocast_dtype("sim")


def _full_precision(args):
    return torch.float32


def _widest_input(args):
    has_float32 = any(_is_castable(value) and value.dtype == torch.float32 for value in args)
    return torch.float32 if has_float32 else _low_precision(args)


def _casting_kernel(op, choose_dtype):
    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(_KEY_SET):
            return op(*_cast(args, choose_dtype(args)), **kwargs)

    return kernel


def register(library: torch.library.Library, fallbacks: torch.library.Library) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, _KEY)
    rules = {_LOW_PRECISION: _low_precision, _FULL_PRECISION: _full_precision, _WIDEST_INPUT: _widest_input}
    for names, choose_dtype in rules.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, _casting_kernel(op, choose_dtype), _KEY)
