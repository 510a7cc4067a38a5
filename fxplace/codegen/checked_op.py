"""Tries an op's declared split rules on the real data of its first call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxplace.core import torch_compat
from fxplace.core.ops.declared_rules import DeclaredRule, common_size, rules_of
from fxplace.errors import MismatchError

_LEAST_TOLERANCE = 1e-4
"""As a share of the largest value. A kernel may add up in another order for another size."""


class CheckedOp:
    def __init__(self, op: Any) -> None:
        self._op = op
        self._names = [each.name for each in torch_compat.schema_of(op).arguments]
        self._unproven = list(rules_of(op))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._op(*args, **kwargs)
        if self._unproven:
            arguments = dict(zip(self._names, args, strict=False)) | kwargs
            self._unproven = [rule for rule in self._unproven if not self._is_settled(rule, arguments, result)]
        return result

    def _is_settled(self, rule: DeclaredRule, arguments: Mapping[str, Any], result: Any) -> bool:
        """No rows, or results that are all zero, prove nothing, so the next call tries again."""
        cut = [(each, dim) for name, dim in rule.inputs for each in torch_compat.tree_leaves(arguments.get(name))]
        length = common_size([(each.shape, dim) for each, dim in cut if each is not None])
        if not length:
            return length is None
        if length == 1:
            arguments, length = _mapped(rule, arguments, _with_second_row), 2
            result = self._op(**arguments)
        middle = max(1, length // 3)  # Equal parts would hide a mean that stands for a sum.
        parts = [
            torch_compat.tree_leaves(self._op(**_mapped(rule, arguments, _part, start, end)))
            for start, end in ((0, middle), (middle, length))
        ]
        wholes = torch_compat.tree_leaves(result)
        for index, (dim, whole, *pieces) in enumerate(zip(rule.outputs, wholes, *parts, strict=True)):
            if whole is not None and not _make_up(pieces, whole, dim):
                raise MismatchError(
                    f"{rule.text} is false: result {index} of the whole is not "
                    f"{'the sum' if dim == 'sum' else f'the join along dimension {dim}'} of those of two parts. "
                    "Correct the rule, or remove it, and the op runs on the whole batch."
                )
        return any(bool(whole.any()) for whole in wholes if whole is not None)


def _mapped(rule: DeclaredRule, arguments: Mapping[str, Any], function: Any, *bounds: int) -> dict[str, Any]:
    def apply(value: Any, dim: int) -> Any:
        if isinstance(value, list | tuple):
            return [apply(each, dim) for each in value]
        return None if value is None else function(value, dim, *bounds)

    return {**arguments, **{name: apply(arguments.get(name), dim) for name, dim in rule.inputs}}


def _part(tensor: Tensor, dim: int, start: int, end: int) -> Tensor:
    return tensor.narrow(dim, start, end - start).clone()


def _with_second_row(tensor: Tensor, dim: int) -> Tensor:
    """The same values in another order are as valid as the first row's, and still show an op that mixes rows."""
    return torch.cat([tensor, tensor.roll(1)], dim)


def _make_up(pieces: list[Tensor], whole: Tensor, dim: int | str) -> bool:
    try:
        made = torch.cat(pieces, dim) if isinstance(dim, int) else torch.stack(pieces).sum(0).to(whole.dtype)
    except (RuntimeError, IndexError):
        return False
    if made.shape != whole.shape or not whole.numel() or not (whole.is_floating_point() or whole.is_complex()):
        return made.shape == whole.shape and torch.equal(made, whole)
    wide = whole.dtype if whole.element_size() > 2 else torch.float32
    largest = max(float(each.to(wide).abs().nan_to_num(0, 0).max()) for each in pieces if each.numel())
    tolerance = max(_LEAST_TOLERANCE, 4 * torch.finfo(whole.dtype).eps) * largest
    return torch.allclose(made.to(wide), whole.to(wide), rtol=0, atol=tolerance, equal_nan=True)
