"""Memory that NumPy can reach, and so change behind the tape's back."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fxplace.capture.recording.placeholders import Placeholder
from fxplace.capture.recording.tape import Ref
from fxplace.errors import CaptureError

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder


class _Loan(NamedTuple):
    ref: Ref
    position: int
    lent: Tensor
    snapshot: Tensor
    line: str


class SharedArrays:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._tape = recorder, recorder.tape
        self.snapshots: dict[Ref, Tensor] = {}
        """Of inputs, as the ops that have used them saw them."""
        self._loans: list[_Loan] = []

    def watch(self, ref: Ref) -> None:
        """torch forbids resizing exactly the memory that it does not own alone."""
        tensor = self._tape.inputs[ref].tensor
        if tensor.is_cpu and not (tensor.requires_grad or tensor.untyped_storage().resizable() or tensor.is_shared()):
            with self._recorder.paused():
                self.snapshots[ref] = tensor.clone()

    def is_shared(self, ref: Ref) -> bool:
        return ref in self.snapshots

    def checked(self, ref: Ref) -> Ref:
        """An input that has changed since it was last used is a new one."""
        if ref not in self.snapshots:
            return ref
        tensor = self._tape.inputs[ref].tensor
        with self._recorder.paused():
            has_changed = self._keep_if_changed(ref)
        return self._recorder.adopt(tensor) if has_changed else ref

    def _keep_if_changed(self, ref: Ref) -> bool:
        found = self._tape.inputs[ref]
        if has_changed := not _same_bytes(found.tensor, self.snapshots[ref]):
            self._tape.inputs[ref] = found._replace(tensor=self.snapshots.pop(ref))
        return has_changed

    def lend(self, tensor: Any) -> Tensor:
        """A tensor on the host for `numpy()` to share."""
        recorder = self._recorder
        value = recorder.values.of(tensor)
        if recorder.tape is not self._tape:
            return recorder.arrays.lend(tensor)
        ref = (
            tensor._ref
            if type(tensor) is Placeholder and tensor._tape is self._tape
            else self._tape.refs.get(id(tensor))
        )
        line = recorder.line() if ref is not None else ""
        with recorder.paused():
            if ref is None:
                return value.cpu()
            storage = self._tape.storages[ref]
            found = self._tape.inputs.get(storage)
            if (
                found
                and value.is_cpu
                and not found.tensor.requires_grad
                and value.untyped_storage() is found.tensor.untyped_storage()
            ):
                if storage not in self.snapshots:
                    self.snapshots[storage] = found.tensor.clone()
                return value
            self._loans.append(_Loan(ref, len(self._tape.ops), lent := value.to("cpu", copy=True), lent.clone(), line))
        return lent

    def settle(self) -> None:
        """Call before the tape runs."""
        for ref in list(self.snapshots):
            self._keep_if_changed(ref)

    def require_loans_unwritten(self) -> None:
        tape = self._tape
        for ref, position, lent, snapshot, line in self._loans:
            if not _same_bytes(lent, snapshot):
                later = (each for op in tape.ops[position:] for each in op.operands)
                used = {tape.storages[each] for each in (*later, *(each._ref for each in tape.alive()), *tape.inputs)}
                if tape.storages[ref] in used:
                    raise CaptureError(
                        f"{line}: the step writes to this array, and goes on to use the tensor that it came from, "
                        "which would not see that. Write to a `copy()`, and use `torch.from_numpy`."
                    )


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(each.contiguous().reshape(-1).view(torch.uint8) for each in (first, second)))
