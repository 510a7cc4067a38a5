"""Finds the outcome of a call that has not been seen with these layouts."""

import math
from collections.abc import Sequence

import torch

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import Form, Number
from fxplace.capture.calls.outcomes import Kind, Outcome, TensorMeta, UnplaceableResultError, observe, operands_like
from fxplace.capture.calls.size_rules import SizeRules
from fxplace.core import torch_compat

_MOST_TRIED_ELEMENTS = 2**24


class Inference:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._fake_mode = torch_compat.FakeTensorMode()
        self._rules = SizeRules(device)

    def outcome(self, form: Form, layouts: Sequence[TensorMeta], numbers: Sequence[Number], call: int) -> Outcome:
        """`call` counts the calls of the step. Raises what eager would."""
        if (found := self._rules.apply(form, layouts, numbers)) is not None:
            return found
        try:
            with torch_compat.quiet_fake_kernels(), self._fake_mode:
                found = observe(form, *operands_like(layouts, self._device), numbers, self._device)
        except torch_compat.TRACE_ONLY_ERRORS:
            return Outcome(form, Kind.NEEDS_VALUES)
        except UnplaceableResultError:
            raise
        except Exception as error:
            failure = error
        else:
            with torch_compat.quiet_fake_kernels():
                self._rules.learn(found, layouts, numbers, call)
            return found
        if not torch_compat.is_from_fake_kernel(failure):
            self._raise_as_eager(form, layouts, numbers, failure)
        return Outcome(form, Kind.NEEDS_VALUES)

    def _raise_as_eager(
        self, form: Form, layouts: Sequence[TensorMeta], numbers: Sequence[Number], own: Exception
    ) -> None:
        """Fake kernels have errors of their own, and words of their own for eager's."""
        if sum(math.prod(each.shape) for each in layouts) > _MOST_TRIED_ELEMENTS:
            raise own
        host = torch.device("cpu")
        operands, _ = operands_like(layouts, host)
        for operand in operands:
            operand.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        with torch.random.fork_rng([]), form.ambient.applied(host):
            portable.call(form.function, *form.filled(operands, numbers), host)
