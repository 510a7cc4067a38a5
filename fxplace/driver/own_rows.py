"""With `batch="per_rank"`: finds out which of a call's tensors are rows, and joins the others for real."""

import inspect
import weakref
import zlib
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.capture.recording.recorder import is_plain
from fxplace.config.options import Options
from fxplace.core import containers, torch_compat
from fxplace.errors import FxplaceError, PeerError
from fxplace.runtime.cluster import Cluster

_COUNTING = 2
"""Tells this meeting of the ranks from their others."""
_is_by_sample: "weakref.WeakKeyDictionary[Cluster, dict[str, bool]]" = weakref.WeakKeyDictionary()
"""For each list in the arguments of a step, whether earlier calls have shown it to have one item for each row."""


class Part(NamedTuple):
    """This rank's share of one tensor argument."""

    name: str
    tensor: Tensor
    dim: int
    place: tuple[str, Any]
    """The name of its container, and its key there."""

    def with_rows(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return (*shape[: self.dim], rows, *shape[self.dim + 1 :])


class _Form(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    dim: int


class OwnRows:
    def __init__(self, arguments: inspect.BoundArguments, options: Options, cluster: Cluster) -> None:
        """Every rank must make one for each call."""
        self._options, self._cluster = options, cluster
        self.parts: list[Part] = []
        """The tensors that have a row for each sample, and stay on their ranks."""
        self._lists: dict[str, tuple[list[Any], tuple[str, Any]]] = {}
        self._seen: set[int] = set()
        for name, value in arguments.arguments.items():
            if (dim := options.batch_dim_of(name)) is not None:
                self._visit(value, name, ("", name), dim)
        if not self.parts:
            raise FxplaceError(
                'batch="per_rank" needs a tensor argument that holds the samples, and this call has none.'
            )
        self.joined: dict[tuple[str, Any], Any] = {}
        """By their places, the values that every rank gets whole, such as the images beside a text."""
        self.rows, self.shapes = self._exchange()
        """For each rank: its count of rows, and the shape of each part as if it had them all."""

    def _visit(self, value: Any, name: str, place: tuple[str, Any], dim: int) -> None:
        is_data = type(value) is Tensor and is_plain(value) and value.is_leaf
        if id(value) in self._seen or not (is_data or containers.is_container(value)):
            return
        self._seen.add(id(value))
        if type(value) is list:
            self._lists[name] = value, place
        if not is_data:
            for key, child in containers.children(value):
                self._visit(child, containers.child_path(name, key), (name, key), dim)
        elif -value.dim() <= dim < value.dim():
            self.parts.append(Part(name, value, dim % value.dim(), place))

    def _all_gather(self, value: Any) -> list[Any]:
        """A process that plans for ranks that have not started takes them all to be like itself."""
        return [value] * self._options.shards if self._cluster.rank is None else self._cluster.all_gather(value)

    def _exchange(self) -> tuple[tuple[int, ...], list[list[tuple[int, ...]]]]:
        forms = {part.name: (str(part.tensor.dtype), tuple(part.tensor.shape), part.dim) for part in self.parts}
        lengths = {name: len(items) for name, (items, _) in self._lists.items()}
        count, *others = {shape[dim] for _, shape, dim in forms.values()}
        outline = [(part.name, part.tensor.dtype, part.with_rows(tuple(part.tensor.shape), 0)) for part in self.parts]
        own = [_COUNTING, count, 0 if others or count in lengths.values() else 1 + zlib.crc32(repr(outline).encode())]
        table = [own] * self._options.shards if self._cluster.rank is None else self._cluster.all_gather_ints(own)
        if any(theirs[0] != _COUNTING for theirs in table):
            raise PeerError('with batch="per_rank", every rank must make each call of the step, and of its `plan`.')
        known = _is_by_sample.setdefault(self._cluster, {})
        if all(theirs[2] and theirs[2] == own[2] for theirs in table):
            known.update(dict.fromkeys(lengths, False))
            rows, by_rank = tuple(theirs[1] for theirs in table), [forms] * len(table)
        else:
            by_rank, all_lengths = map(list, zip(*self._all_gather((forms, lengths)), strict=True))
            rows = self._sort_out([{name: _Form(*each[name]) for name in each} for each in by_rank], all_lengths, known)
        if not sum(rows):
            raise FxplaceError(f"`{self.parts[0].name}` has no samples on any rank. Skip the call.")
        return rows, [[part.with_rows(each[part.name][1], sum(rows)) for part in self.parts] for each in by_rank]

    def _sort_out(
        self, forms: list[dict[str, _Form]], lengths: list[dict[str, int]], known: dict[str, bool]
    ) -> tuple[int, ...]:
        """The rows are the leading sizes that most tensors share."""
        names = list(dict.fromkeys(name for each in forms for name in each))
        counts = {
            name: tuple(each[name].shape[each[name].dim] for each in forms)
            for name in names
            if all(name in each for each in forms)
        }
        lists = {name: tuple(each.get(name) for each in lengths) for name in lengths[0]}
        if not counts:
            raise PeerError(f"the ranks' batches cannot be joined: no tensor is on all of them. They have {names}.")
        # Of a list, only the tensors that are nested least count, or each rank's first boxes could outvote the images.
        depths = {name: sum(_is_in(name, each) for each in lists) for name in counts}
        votes = Counter(count for name, count in counts.items() if depths[name] == min(depths.values()))
        ((rows, _),) = votes.most_common(1)
        for name, sizes in lists.items():
            inside = [each for each in names if _is_in(each, name)]
            has_rows_beside = any(count == rows and each not in inside for each, count in counts.items())
            if sizes != rows or not inside or not has_rows_beside:
                known[name] = False
                continue
            if name not in known and all(counts.get(each) == rows for each in inside):
                raise FxplaceError(
                    f"`{name}` has as many items as there are samples, and so has each of its tensors. If it has an "
                    "item for each sample, start with another batch. If each tensor holds all samples, make it a tuple."
                )
            if known.setdefault(name, True):
                self._join_list(name)
                names = [each for each in names if each not in inside]
        for name in names:
            kinds = {f"{each[name].dtype} {len(each[name].shape)}-D" for each in forms if name in each}
            if len(kinds) > 1:
                raise PeerError(f"the ranks' batches cannot be joined: `{name}` is {' and '.join(sorted(kinds))}.")
            if counts.get(name) != rows:
                self._join_tensor(name, [each[name] for each in forms if name in each])
        self.parts = [part for part in self.parts if part.name in names and counts.get(part.name) == rows]
        return rows

    def _join_list(self, name: str) -> None:
        items, place = self._lists[name]
        self.joined[place] = [item for theirs in self._shared(items, name) for item in theirs]

    def _join_tensor(self, name: str, forms: list[_Form]) -> None:
        dim, own = forms[0].dim, next((part for part in self.parts if part.name == name), None)
        if len({each.shape[:dim] + each.shape[dim + 1 :] for each in forms if each.shape[dim]}) > 1:
            raise PeerError(
                f"`{name}` does not have a row for each sample, and its other sizes differ between the ranks: "
                f"{[each.shape for each in forms]}. Pad it to one size on every rank."
            )
        found = [each for each in self._shared(own and (own.tensor, own.place), name) if each]
        pieces = [tensor for tensor, _ in found if tensor.shape[dim]] or [found[0][0]]
        self.joined[found[0][1]] = torch.cat(pieces, dim)

    def _shared(self, value: Any, name: str) -> list[Any]:
        def sent(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                raise FxplaceError(f"`{name}` does not have a row for each sample, so it cannot get a gradient.")
            return tensor.to("cpu", copy=True)

        with torch.serialization.safe_globals([containers.Attribute]):
            table = self._all_gather(torch_compat.tree_map_only(Tensor, sent, value))
        return torch_compat.tree_map_only(Tensor, lambda each: each.to(self.parts[0].tensor.device), table)  # type: ignore[no-any-return]


def _is_in(name: str, container: str) -> bool:
    return name.startswith(f"{container}[")
