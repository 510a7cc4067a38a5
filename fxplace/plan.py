"""A plan, as users see it."""

import functools
import os
from pathlib import Path

from torch import fx

from fxplace.planning.compiled_plan import CompiledPlan, Transfer
from fxplace.report import summary
from fxplace.report.dump import page
from fxplace.report.dump.files import write_files


class Plan:
    """Where each part of one path through a step runs, for one family of shapes, and what that should cost."""

    def __init__(self, compiled_plan: CompiledPlan) -> None:
        self._compiled_plan = compiled_plan

    @functools.cached_property
    def graph_module(self) -> fx.GraphModule:
        """The placed joint graph. Each op's `meta` has `device`, `phase`, `module` and `source`."""
        return fx.GraphModule(dict(self._compiled_plan.constants), self._compiled_plan.graph_at_its_sizes())

    @property
    def transfers(self) -> list[Transfer]:
        """One step's copies, each with `source`, `target` and `nbytes`."""
        return list(self._compiled_plan.transfers)

    @property
    def microbatches(self) -> int:
        return self._compiled_plan.strategy.microbatches

    @property
    def step_time(self) -> float:
        """Predicted seconds."""
        return self._compiled_plan.simulation.step_time

    @property
    def peak_memory(self) -> dict[str, int]:
        """Predicted bytes, by device name."""
        return dict.fromkeys(self._compiled_plan.options.devices, 0) | self._compiled_plan.simulation.peak_memory

    def dump(self, folder: str | os.PathLike[str]) -> Path:
        """Write every file needed to inspect the plan into `folder`, and return its path."""
        return write_files(self._compiled_plan, Path(folder))

    def __str__(self) -> str:
        return summary.as_text(self._compiled_plan)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.as_fragment(self._compiled_plan)
