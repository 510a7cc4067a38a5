"""Tells which part of a step's result is its loss."""

from collections.abc import Mapping, Sequence

from torch import Tensor


def loss_in(result: object, members: Sequence[object]) -> Tensor | None:
    """The differentiable scalar that `result` calls `loss`, else the first among its `members`."""
    scalars = list(filter(_is_differentiable_scalar, members))
    if members:
        named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        scalars[:0] = filter(_is_differentiable_scalar, [named])
    return scalars[0] if scalars else None  # type: ignore[return-value]


def _is_differentiable_scalar(value: object) -> bool:
    is_differentiable = isinstance(value, Tensor) and value.grad_fn is not None and value.is_floating_point()
    return is_differentiable and all(type(size) is int and size == 1 for size in value.shape)  # type: ignore[attr-defined]
