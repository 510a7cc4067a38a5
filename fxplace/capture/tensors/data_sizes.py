"""Sizes that come out of a tensor's values, such as the number of rows that are routed to each expert."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxplace.capture.recorder import Recorder
from fxplace.capture.stand_ins import scalars
from fxplace.core import torch_compat
from fxplace.core.sizes import depends_on_data


class DataSizes:
    def __init__(self, recorder: Recorder, keeps_counts_open: bool) -> None:
        """Without `keeps_counts_open`, a count that is used as a size becomes a condition of the plan."""
        self.has_open_counts = False
        self._keeps_counts_open = keeps_counts_open
        self._recorder = recorder
        self._copied: list[tuple[Tensor, int]] = []
        """Copies that stand for views, and what they were taken from, each with its version."""

    def unbind(self, tensor: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
        """Python is about to loop over its rows, so their number becomes a condition."""
        if dim == 0 and tensor.dim() and depends_on_data(tensor.shape[0]):
            count = int(torch.full((), tensor.shape[0], dtype=torch.int64))
            tensor = self._in_place_of_view(tensor.index_select(0, torch.arange(count, device=tensor.device)), tensor)
        return tensor.unbind(dim)

    def split(self, tensor: Tensor, sizes: Sequence[Any], dim: int) -> tuple[Tensor, ...] | None:
        """None unless the sizes are counts."""
        if not any(map(self._is_count, sizes)):
            return None
        ends: list[Any] = list(itertools.accumulate(sizes, initial=0))
        is_whole = ends[-1].as_tensor(torch.int64) == tensor.shape[dim]
        torch_compat.assert_in_graph(is_whole, "split_with_sizes expects split_sizes to sum exactly to the size")
        return tuple(self._between(tensor, dim, *pair) for pair in itertools.pairwise(ends))

    def rows(self, tensor: Tensor, index: Any) -> Tensor | None:
        """`tensor[index]`, if that is a slice between counts."""
        return self._between(tensor, 0, index.start, index.stop) if self._is_between_counts(index) else None

    def assign(self, tensor: Tensor, index: Any, value: Any) -> Tensor | None:
        """`tensor[index] = value`, if that writes whole rows or columns at a counted place, as into a ring buffer."""
        *before, last = index if type(index) is tuple and index else (index,)
        if not (self._is_between_counts(last) and all(type(each) is slice and each == slice(None) for each in before)):
            return None
        dim = len(before)
        if not isinstance(value, Tensor) or value.dim() != tensor.dim() or value.shape[dim] == 1:
            return None
        first, end = self._bounds(tensor.shape[dim], last.start, last.stop)
        torch_compat.assert_in_graph(end - first == value.shape[dim], "the value does not have the size of the slice")
        positions = first + torch.arange(value.shape[dim], device=tensor.device)
        tensor[(*before, positions)] = value.to(tensor.dtype)
        return tensor

    def _is_count(self, size: Any) -> bool:
        return self._keeps_counts_open and scalars.is_symbolic(size) and size.from_tensors is not None

    def _is_between_counts(self, index: Any) -> bool:
        return type(index) is slice and index.step is None and any(map(self._is_count, (index.start, index.stop)))

    def _bounds(self, size: int, start: Any, stop: Any) -> tuple[Tensor, Tensor]:
        """What `slice.indices` gives."""
        self.has_open_counts = True

        def within(bound: Any) -> Tensor:
            place: Tensor = (
                bound.as_tensor(torch.int64) if scalars.is_symbolic(bound) else torch.full((), bound, dtype=torch.int64)
            )
            return torch.where(place < 0, place + size, place).clamp(0, size)

        return within(0 if start is None else start), within(size if stop is None else stop)

    def _between(self, tensor: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
        """A mask gives the part's size a bound, by which its memory is planned."""
        first, end = self._bounds(tensor.shape[dim], start, stop)
        positions = torch.arange(tensor.shape[dim], device=tensor.device)
        part = tensor.index_select(dim, positions[(positions >= first) & (positions < end)])
        return self._in_place_of_view(part, tensor)

    def _in_place_of_view(self, copy: Tensor, base: Tensor) -> Tensor:
        self._copied += [(each, torch_compat.version_of(each)) for each in (copy, base)]
        return copy

    def check_unwritten(self) -> None:
        if any(torch_compat.version_of(tensor) != version for tensor, version in self._copied):
            what = "the step writes in place to a tensor that it has cut into parts whose sizes depend on the data"
            self._recorder.refuse(what, "Use the out-of-place op.")
