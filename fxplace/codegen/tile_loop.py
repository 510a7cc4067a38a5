"""Runs part of a task once for each tile of tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.codegen.rng import Draws
from fxplace.core import ir
from fxplace.core.sizes import Extent, without_repeats


class Ends(NamedTuple):
    """Which form of a loop's body a tile runs. The first starts the results, and both ends have their margins."""

    is_first: bool
    is_last: bool


class TileLoop:
    def __init__(self, count: int, has_margin_after: bool) -> None:
        self.__name__ = "tiles"
        self.bodies: dict[Ends, Callable[..., Any]] = {}
        """The backend fills these in."""
        self._count = count
        self._has_margin_after = has_margin_after

    def forms(self) -> list[Ends]:
        return [Ends(first, last) for first in (True, False) for last in {False, self._has_margin_after}]

    def __call__(self, extent: Extent, tokens: int, *inputs: Any) -> Sequence[Tensor]:
        tiles = ir.micro_rows(tokens, max(1, min(self._count, tokens)))
        results: list[Any] = []
        for tile in tiles:
            body = self.bodies[Ends(tile is tiles[0], tile is tiles[-1] and self._has_margin_after)]
            results, _ = body([inputs, *results], (*extent, tile.start, tile.size), Draws(0, {}))
        return results[0]  # type: ignore[no-any-return]


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """Some kernels silently rely on the memory order that was traced."""
    return _from_order(tensor.permute(order).contiguous(), order)


def _from_order(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute([order.index(dim) for dim in range(len(order))])


def _blocks(tensor: Tensor, dim: int, outer: int) -> Tensor:
    return tensor.unflatten(dim, (outer, tensor.shape[dim] // outer))  # type: ignore[no-any-return]


def tile_of(whole: Tensor, dim: int, outer: int, start: int, size: int, order: list[int]) -> Tensor:
    """What was expanded stays so."""
    shape = [*whole.shape[:dim], outer * size, *whole.shape[dim + 1 :]]
    part = without_repeats(whole, whole.stride())
    if whole.stride(dim):
        part = _blocks(part, dim, outer).narrow(dim + 1, start, size).flatten(dim, dim + 1)
    return in_order(part, order).expand(shape)


def new_whole(part: Tensor, shape: list[int], order: list[int]) -> Tensor:
    return _from_order(part.new_empty([shape[dim] for dim in order]), order)


def paste_tile(whole: Tensor, part: Tensor, dim: int, outer: int, start: int, size: int) -> Tensor:
    _blocks(whole, dim, outer).narrow(dim + 1, start, size).copy_(_blocks(part, dim, outer))
    return whole


@functools.cache
def half_matmul_adder(device: torch.device) -> Callable[[Tensor | None, Tensor, Tensor], Tensor]:
    """Adds a matmul in half precision to a sum in single precision, or starts one, without holding its whole result."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return _add_in_blocks
    factor = torch.zeros(8, 8, dtype=torch.bfloat16, device=device)
    try:
        _add_in_one_kernel(None, factor, factor)
    except RuntimeError:  # Older versions of torch want the sum in the factors' precision.
        return _add_in_blocks
    return _add_in_one_kernel


def _add_in_one_kernel(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    total = _no_terms(left, right) if total is None else total
    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def _add_in_blocks(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    total = _no_terms(left, right) if total is None else total
    for rows, block in zip(total.chunk(ir.TERM_BLOCKS), left.chunk(ir.TERM_BLOCKS), strict=True):
        rows.add_(torch.mm(block, right))
    return total


def _no_terms(left: Tensor, right: Tensor) -> Tensor:
    return left.new_zeros((left.shape[0], right.shape[1]), dtype=torch.float32)
