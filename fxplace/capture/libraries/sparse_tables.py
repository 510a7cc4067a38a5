"""Lookups in a table with `sparse=True`. Plans deliver the gradients of the rows, and the commit makes them sparse."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxplace.capture.recording.placeholders import Placeholder
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder


class SparseTerm(NamedTuple):
    """Of a table's gradient."""

    table: Tensor
    rows: Tensor
    grads: Tensor
    padding: int | None

    def accumulate(self) -> None:
        table = self.table
        rows, grads = self.rows.to(table.device).flatten(), self.grads.to(table.device).reshape(-1, table.shape[1])
        if self.padding is not None:
            is_kept = rows != self.padding % len(table)
            rows, grads = rows[is_kept], grads[is_kept]
        term = torch.sparse_coo_tensor(rows[None].long(), grads, table.shape, check_invariants=False)
        table.grad = term if table.grad is None else table.grad + term


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, padding: int | None, recorder: "Recorder") -> Tensor:
        context.table, context.rows, context.padding, context.recorder = table, rows.clone(), padding, recorder
        return F.embedding(rows, table)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[None, ...]:
        recorder = context.recorder
        if not recorder.gradients.adds_to_leaves:
            what = "a sparse gradient needs a plain `backward()` inside the step"
            recorder.refuse(what, "Call that, or build the embedding with `sparse=False`.")
        recorder.tape.sparse_terms.append(SparseTerm(context.table, context.rows, grads[0].clone(), context.padding))
        return (None,) * 4


def look_up(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For `embedding` and `embedding_bag`, which name all but their tensors when they call a function mode."""
    with recorder:
        is_sparse = kwargs.get("sparse") and args[1].requires_grad and torch.is_grad_enabled()
    if not is_sparse:
        return recorder.record(function, args, kwargs)
    given: dict[str, Any] = inspect.signature(function).bind(*args, **kwargs).arguments | {"sparse": False}
    rows, table, padding = given.pop("input"), given.pop("weight"), given.get("padding_idx")
    is_bag = function is F.embedding_bag
    has_options = (
        given.get("max_norm") is not None or given.get("scale_grad_by_freq") or (is_bag and padding is not None)
    )
    if (
        has_options
        or type(table) is Placeholder
        or not recorder.runner.is_alone
        or any(torch_compat.hook_tables(table))
    ):
        what = "`sparse=True` works only in plain calls of one process, for a weight with no hooks or other options"
        recorder.refuse(what, "Build it with `sparse=False`, and use Adam for SparseAdam.")
    with recorder:
        found = _Lookup.apply(table, rows, padding, recorder)  # type: ignore[no-untyped-call]
        if not is_bag:
            return found
        positions = torch.arange(rows.numel(), dtype=rows.dtype).view_as(rows)
        return F.embedding_bag(positions, found.flatten(0, -2), **given)
