"""What a parameter costs its home, beyond the graph: its gradient, its optimizer state, and the update itself."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, optim

from fxplace.config.devices import device_of
from fxplace.config.options import Options
from fxplace.core.live_optimizers import unwrapped
from fxplace.core.optimizer_trial import state_for_each_element
from fxplace.core.script import Bindings, Script
from fxplace.core.sizes import Values
from fxplace.core.stock_optimizers import (
    EXTRA_STATE,
    STATE_COPIES,
    is_stock,
    leaves_kernel_open,
    treats_parameters_apart,
)
from fxplace.core.wrappers import stored_bytes
from fxplace.planning.costs import KINDS, Work, no_work
from fxplace.planning.placement.workload import LayerPhase, Weight

_BATCH_COPIES = 3
"""The next batch, and `step.stream`'s own copy of each."""


@dataclass(frozen=True)
class Footprint:
    nbytes: int
    itemsize: int
    grad: int = 0
    """The gradient that is still there when the next call starts."""
    state: int = 0
    """Optimizer state, whether or not it exists yet."""
    is_trained: bool = False
    is_updated_alone: bool = False
    update_passes: float = 0.0
    """How often the update reads or writes that many bytes."""
    update_calls: float = 0.0
    scratch_alone: int = 0
    """The optimizer's temporaries, if it takes one parameter at a time."""
    scratch_together: int = 0
    """The same, if it takes all at once."""
    copies: int = 0
    """What a delayed update holds besides: a weight's second version, or the batches on their way."""

    @property
    def resident(self) -> int:
        return self.nbytes + self.grad + self.state + self.copies

    @property
    def update(self) -> Work:
        work = no_work()
        work[0, KINDS.index("calls")] = self.update_calls
        work[0, KINDS.index("bytes")] = self.update_passes * self.nbytes
        return work

    def as_weight(self, first_use: LayerPhase, home: str | None) -> Weight:
        new_grad = self.nbytes if self.is_trained else 0
        resident = self.resident + new_grad
        return Weight(
            self.nbytes, self.itemsize, resident, first_use, home, self.is_trained, self.update, self.is_updated_alone
        )


def footprints(script: Script, bindings: Bindings, options: Options, sizes: Values) -> dict[int, Footprint]:
    """What each slot costs in a steady run of calls."""
    has_grad = {
        slot: tensor.is_leaf and tensor.grad is not None and not tensor.grad.is_sparse
        for slot, tensor in enumerate(bindings.tensors)
    }
    trained = set()
    keeps_grad = dict(has_grad)
    for commit in script.commits:
        trained |= {slot for slot, key in commit.grads.items() if key is not None} | set(commit.grad_data)
        keeps_grad |= {slot: key is not None for slot, key in commit.grads.items()}
    if script.loss:
        trained |= script.loss.grads.keys()
        keeps_grad |= dict.fromkeys(script.loss.grads, True)
    inside = [call.optimizer for call in script.calls if call.optimizer]
    groups = {
        id(parameter): (optimizer, group)
        for optimizer in (*script.outside_optimizers, *inside)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    on_host = all(device_of(name).is_host for name in options.devices)
    is_cuda = any(device_of(name).type == "cuda" for name in options.devices)
    found = {}
    for index, slot in enumerate(script.slots):
        size = slot.nbytes(sizes)
        grad = size * (has_grad[index] or keeps_grad[index])
        found[index] = Footprint(size, slot.itemsize, grad, is_trained=index in trained)
        # The graph does not show a sparse gradient.
        is_sparse = (
            id(bindings.tensors[index]) in groups and type(groups[id(bindings.tensors[index])][0]) is optim.SparseAdam
        )
        if id(bindings.tensors[index]) in groups and (index in trained or has_grad[index] or is_sparse):
            optimizer, group = groups[id(bindings.tensors[index])]
            whole = _with_optimizer(found[index], bindings.tensors[index], optimizer, group, on_host, is_cuda)
            # An update outside the step takes none of its time, and finds the room that its activations had.
            found[index] = whole if optimizer in inside else replace(found[index], state=whole.state)
    if options.staleness:
        counts = dict.fromkeys(script.argument_slots, _BATCH_COPIES) | dict.fromkeys(script.weight_slots(bindings), 1)
        found |= {slot: replace(found[slot], copies=count * found[slot].nbytes) for slot, count in counts.items()}
    return found


def _with_optimizer(
    plain: Footprint, parameter: Tensor, optimizer: Any, group: dict[str, Any], on_host: bool, is_cuda: bool
) -> Footprint:
    name = next((kind.__name__ for kind in type(optimizer).__mro__ if kind.__name__ in STATE_COPIES), "")
    copies = STATE_COPIES.get(name, 2) + (name in ("SGD", "RMSprop", "Adam", "AdamW")) * sum(
        bool(group.get(key)) for key in EXTRA_STATE
    )
    existing = [
        value for value in optimizer.state.get(parameter, {}).values() if isinstance(value, Tensor) and value.dim()
    ]
    state = copies * plain.nbytes
    if existing and not is_stock(unwrapped(optimizer)):
        state = sum(map(stored_bytes, existing))
    elif not is_stock(unwrapped(optimizer)) and (each := state_for_each_element(unwrapped(optimizer))) is not None:
        state = math.ceil(each * parameter.numel())
    is_fused = bool(group.get("fused")) or (on_host and leaves_kernel_open(optimizer, group))
    is_foreach = not is_fused and (group.get("foreach") or (group.get("foreach") is None and is_cuda))
    decays = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
    temporaries = (
        0
        if is_fused
        else decays
        + bool(group.get("nesterov"))
        + (0 if name == "SGD" else 1 if is_foreach and name.startswith("Adam") else 3)
    )
    return replace(
        plain,
        state=state,
        is_trained=True,
        is_updated_alone=treats_parameters_apart(optimizer),
        update_passes=3 + 2 * copies if is_fused else 3 + 8 * copies,
        update_calls=(6 if on_host else 3) if is_fused or is_foreach else 4 + 8 * copies,
        scratch_alone=0 if is_foreach else temporaries * plain.nbytes,
        scratch_together=temporaries * plain.nbytes if is_foreach else 0,
    )
