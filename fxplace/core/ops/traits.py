"""What the compiler knows of each op, beyond its schema. Split rules have a table of their own.

Only ATen's ops are listed. Anyone else's op gets the safe answer, whatever it is called.
"""

import enum
import fnmatch
import functools
from collections.abc import Mapping
from typing import Any

import torch

from fxplace.core import torch_compat


class Trait(enum.Flag):
    UNDECLARED_VIEW = enum.auto()
    """Its result shares its argument's storage, and its schema does not say so."""
    READS_STORAGE = enum.auto()
    """Its result depends on its argument's strides and offset."""
    UNINITIALISED = enum.auto()
    SPARSE = enum.auto()
    FOREACH = enum.auto()
    TAKES_LISTS_IN_STEP = enum.auto()
    """Its lists may span devices, so long as their n-th tensors share one."""
    HIDDEN_EFFECT = enum.auto()
    """It writes to an argument, resizes it or checks it, in a way that only AOTAutograd knows."""
    SLOW_IF_DECOMPOSED = enum.auto()
    MAY_FAIL = enum.auto()
    """On some values it raises, or asserts on a device."""
    MAY_FAIL_ON_INTEGERS = enum.auto()
    """The same, for an index or a divisor."""
    ATTENTION = enum.auto()
    """It is tagged as random even with no dropout."""
    KEEPS_SEED = enum.auto()
    """What it saves for backward has no shape or device that can be told beforehand."""
    TAKES_EMPTY = enum.auto()
    """torch has no short cut around it for an empty tensor. The same holds for views and pointwise ops."""
    READS_ON_HOST = enum.auto()
    """Its CUDA kernel waits for a value, or may."""
    BACKWARD = enum.auto()
    NATIVE_NORM = enum.auto()
    # The kinds of cost.
    MATMUL = enum.auto()
    LOOKUP = enum.auto()
    """It touches only the rows that it returns."""
    TRANSCENDENTAL = enum.auto()
    NORM = enum.auto()
    FUSIBLE = enum.auto()
    """By Inductor, although it is not pointwise."""


_LINEAR_ALGEBRA = "*linalg* !*norm*"
_FAMILIES = {
    Trait.UNDECLARED_VIEW: "_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk",
    Trait.READS_STORAGE: "*as_strided*",
    Trait.UNINITIALISED: "*empty*",
    Trait.SPARSE: "*sparse*",
    Trait.FOREACH: "_foreach_*",
    Trait.TAKES_LISTS_IN_STEP: "_foreach_* _fused_adam* _fused_sgd* _fused_adagrad* _amp_*",
    Trait.HIDDEN_EFFECT: ("*batch_norm* *resize*", _LINEAR_ALGEBRA),
    Trait.SLOW_IF_DECOMPOSED: "*upsample*",
    Trait.MAY_FAIL: ("multinomial bernoulli poisson normal binary_cross_entropy _assert_async", _LINEAR_ALGEBRA),
    Trait.MAY_FAIL_ON_INTEGERS: "*index* *gather* *scatter* *embedding* *nll* *take* *div* *remainder* fmod",
    Trait.ATTENTION: "*attention*",
    Trait.KEEPS_SEED: "*attention* !*cpu*",
    Trait.TAKES_EMPTY: (
        "mm addmm sum mean cat index index_put index_add index_select gather scatter scatter_add _to_copy copy "
        "_unsafe_view slice_backward select_backward slice_scatter select_scatter *zeros* *ones* *full* *empty* arange "
        "bernoulli native_dropout* native_layer_norm* _softmax* gelu* silu* threshold_backward"
    ),
    Trait.READS_ON_HOST: (
        "_local_scalar_dense nonzero* *unique* masked_select bincount histc repeat_interleave isin mode *quantile "
        "*ctc_loss* _grouped_mm *embedding_bag* embedding_renorm *fake_quant* *cholesky* lu_* _lu_* *_solve* *svd* "
        "ormqr",
        _LINEAR_ALGEBRA,
    ),
    Trait.BACKWARD: "*backward*",
    Trait.NATIVE_NORM: "*native_*_norm*",
    Trait.MATMUL: "mm addmm bmm baddbmm",
    Trait.LOOKUP: "embedding index index_select gather nll_loss_forward",
    Trait.TRANSCENDENTAL: (
        "*elu* *silu* *mish* *exp* *log* *tanh* *sigmoid* *softmax* *sin* *cos* *erf* "
        "!*relu* !*logical* !*sigmoid_backward !*tanh_backward"
    ),
    Trait.NORM: "*norm* !*vector_norm",
    Trait.FUSIBLE: "_to_copy *sum* *mean* *softmax* *layer_norm* *rms_norm* nll_loss* *cat* slice_backward",
}
"""Patterns for ATen's names. One that starts with `!` takes names out of those beside it."""


def has(op: Any, trait: Trait) -> bool:
    """`op` is any target of a node."""
    return isinstance(op, torch_compat.OpOverload) and bool(trait & _traits_of(op))


def draws(op: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether a call moves the generator on. Attention's backward replays its forward's seed."""
    if torch.Tag.nondeterministic_seeded not in op.tags or has(op, Trait.BACKWARD):
        return False
    return not has(op, Trait.ATTENTION) or bool(arguments.get("dropout_p"))


@functools.cache
def _traits_of(op: Any) -> Trait:
    if op.namespace != "aten":
        return Trait(0) if op.namespace == "fxplace" else Trait.MAY_FAIL
    name, found = op.overloadpacket.__name__, Trait(0)
    for trait, families in _FAMILIES.items():
        for family in [families] if isinstance(families, str) else families:
            matching = [each for each in family.split() if fnmatch.fnmatchcase(name, each.removeprefix("!"))]
            if matching and not any(each.startswith("!") for each in matching):
                found |= trait
    return found
