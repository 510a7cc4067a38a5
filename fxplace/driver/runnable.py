"""A plan in use, and the sizes that it can take."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fxplace.core import ir
from fxplace.core.sizes import Dim, Values, depends_on_data, evaluator, shape_of, strides_of, value_of
from fxplace.driver.trial import price
from fxplace.passes.costing import cost_nodes
from fxplace.passes.support.context import Context
from fxplace.plan import Plan
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.memory.footprint import Footprint
from fxplace.planning.memory.formulas import grown_peak
from fxplace.planning.schedule.verify import verify_schedule
from fxplace.runtime.executable import Executable
from fxplace.runtime.program import Functions


@dataclass(eq=False)
class Runnable:
    plan: CompiledPlan
    context: Context
    fixed_bytes: Mapping[str, float]
    """For each device, the state that no size changes."""
    original: "Runnable | None" = None
    """The one that the search made, if this is the same placed graph at other sizes."""
    functions: Functions = field(default_factory=dict)
    executable: Executable | None = None
    """Made when it first runs."""
    given_count: int | None = None
    """Of micro-batches, if it was planned to draw as another plan does."""

    def __post_init__(self) -> None:
        self.public = Plan(self.plan)
        self._counts = _element_counts(self.plan) if self.plan.sizes else []
        self._evaluate = evaluator(tuple(count for count, _ in self._counts), tuple(self.plan.sizes))

    def suits(self, microbatches: int | None) -> bool:
        first = self.original or self
        return (
            first.given_count is None
            if microbatches is None
            else microbatches in (first.given_count, first.plan.strategy.microbatches)
        )

    def holds(self, sizes: Values) -> bool:
        """Whether it surely fits the budgets at `sizes`, and has the right count of micro-batches."""
        plan = self.plan
        if self._microbatches_for(sizes) != plan.strategy.microbatches:
            return False
        pairs = zip(self._amounts(sizes), self._amounts(plan.sizes), strict=True)
        growth = max((new / old if old else math.inf for new, old in pairs if new > old), default=1.0)
        return growth == 1 or all(
            grown_peak(peak, self.fixed_bytes.get(name, 0), growth) <= plan.room[name]
            for name, peak in plan.simulation.peak_memory.items()
            if name in plan.room
        )

    def resized(self, sizes: Values, footprints: Mapping[int, Footprint]) -> "Runnable | None":
        """The same placed graph, simulated at `sizes`. None if it does not fit there."""
        strategy = dataclasses.replace(self.plan.strategy, microbatches=self._microbatches_for(sizes))
        context = dataclasses.replace(self.context, sizes=sizes, strategy=strategy)
        graph = ir.copy_graph(self.plan.graph)
        cost_nodes(graph, context)
        trial = price(graph, context, footprints, self.plan.budgets)
        if trial.overfull:
            return None
        verify_schedule(trial.simulation.loads, trial.simulation.instructions)
        changes = {"strategy": strategy, "sizes": sizes, "tasks": trial.tasks, "simulation": trial.simulation}
        plan = dataclasses.replace(self.plan, graph=graph, **changes)  # type: ignore[arg-type]
        return Runnable(plan, context, self.fixed_bytes, self.original or self, self.functions)

    def _microbatches_for(self, sizes: Values) -> int:
        """A batch with fewer rows than micro-batches gets one a row."""
        return int(min((self.original or self).plan.strategy.microbatches, value_of(self.plan.batch_size, sizes)))

    def _amounts(self, sizes: Values) -> list[float]:
        batch = value_of(self.plan.batch_size, sizes)
        share = -(-batch // self.plan.strategy.microbatches) / batch
        counts = zip(self._evaluate(*sizes.values()), self._counts, strict=True)
        return [count * (share if is_split else 1) for count, (_, is_split) in counts]


def _element_counts(plan: CompiledPlan) -> list[tuple[Dim, bool]]:
    """Each way in which a tensor's size varies, with whether a micro-batch has only its share of it."""
    forms = set()
    for node in ir.values(plan.graph):
        for tensor in ir.tensors_of(node):
            pairs = zip(tensor.shape, shape_of(tensor), strides_of(tensor), strict=True)
            varying = (
                size
                for raw, size, stride in pairs
                if type(size) is not int and stride != 0 and not depends_on_data(raw)
            )
            forms.add((tuple(varying), isinstance(node.meta.get("layout"), ir.Split)))
    counts = {(math.prod(sizes), is_split) for sizes, is_split in forms if sizes}
    # What a join holds of the split values is all of their rows.
    return [*counts, *((count, False) for count, _ in counts)]
