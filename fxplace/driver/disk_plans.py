"""Captures and placed graphs on disk, so that a second run of a script traces nothing and searches nothing.

A key has all that its entry was made from, so an entry only saves the time to make the same again.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from fxplace.capture.calls.outcomes import TensorMeta
from fxplace.capture.recording.tape import Question
from fxplace.capture.tracing import trace
from fxplace.capture.tracing.empty_sizes import EmptySizes
from fxplace.capture.tracing.fingerprint import fingerprint, updaters
from fxplace.capture.tracing.formulas import Formula, SizeSource
from fxplace.capture.tracing.guards import Guards
from fxplace.capture.tracing.numbers import NumberGuards
from fxplace.capture.tracing.request import Request
from fxplace.capture.tracing.size_guards import Assumption, SizeGuards, VaryingLayout
from fxplace.capture.tracing.trace import Capture
from fxplace.capture.tracing.varying_sizes import VaryingSizes
from fxplace.config.devices import is_present
from fxplace.core import ir, plain_data, script, torch_compat
from fxplace.core.machine import disk_cache
from fxplace.core.ops.declared_rules import rules_of
from fxplace.core.plain_data import NotPlain, Vocabulary
from fxplace.core.script import Bindings
from fxplace.driver import pass_list, strategy_cache
from fxplace.driver.trial import Trial, price
from fxplace.passes.support.context import Context
from fxplace.planning.memory.footprint import Footprint
from fxplace.planning.placement.strategy import Overlap, Strategy, Weights
from fxplace.planning.schedule.tasks import Size

log = logging.getLogger("fxplace")
_RECORDS = (
    *(
        TensorMeta,
        Question,
        Guards,
        SizeGuards,
        VaryingLayout,
        Assumption,
        EmptySizes,
        NumberGuards,
        Formula,
        SizeSource,
    ),
    *(script.Script, script.Slot, script.VaryingSize, script.Read, script.NumberInput, script.Answer),
    *(script.HeldCall, script.Commit, script.Segment, script.HeldLoss),
    *(ir.Split, ir.Order, ir.Unsplit, ir.Tile, ir.Loop, Size, Strategy, Weights, Overlap),
)
_OF_THIS_PROCESS = ("fake_mode", "modules", "key")
_SETTLED_BY_PLANNING = ("batch_size", "strategy", "homes")


def load_or_capture(request: Request) -> tuple[Capture, Bindings]:
    """From disk, or else traced and put there."""
    with torch_compat.ONE_TRACE_AT_A_TIME:
        try:
            key = f"capture {disk_cache.own_source()} {fingerprint(request)}"
        except NotPlain as error:
            log.debug("%s: its plans are not kept on disk, because of %s", request.definition, error)
            return trace.capture(request)
        if captured := disk_cache.read(key, lambda entry: _read_capture(entry, request, key)):
            tensors, numbers = request.given.tensors, request.given.numbers
            return captured, Bindings(list(tensors), numbers, captured.guards.sizes.read(tensors, numbers))
        captured, bindings = trace.capture(request)
        with contextlib.suppress(NotPlain):
            disk_cache.write(key, _written_capture(captured, bindings, request))
            captured.key = key
        return captured, bindings


def _written_capture(captured: Capture, bindings: Bindings, request: Request) -> dict[str, Any]:
    parts = {name: each for name, each in vars(captured).items() if name not in _OF_THIS_PROCESS}
    lessons = request.shapes and request.shapes.lessons
    vocabulary = Vocabulary(_RECORDS, [*_symbols(captured), *updaters(request.tape)])
    return {"sizes": bindings.sizes, "table": plain_data.write((parts, lessons), vocabulary)}


def _read_capture(entry: Any, request: Request, key: str) -> Capture:
    fake_mode, symbols = VaryingSizes.as_traced(entry["sizes"])
    vocabulary = Vocabulary(_RECORDS, [*symbols, *updaters(request.tape)])
    parts, lessons = plain_data.read(entry["table"], vocabulary, fake_mode)
    captured = Capture(**parts, fake_mode=fake_mode, modules=list(request.names.modules), key=key)
    if request.shapes:
        request.shapes.relearn(*lessons)
    return captured


def _symbols(captured: Capture) -> list[Any]:
    return [each.symbol for each in captured.script.variables]


class StoredTrials:
    """The placed graphs of one capture, in one setting."""

    def __init__(
        self,
        captured: Capture,
        context: Context,
        footprints: Mapping[int, Footprint],
        budgets: Mapping[str, int],
        microbatches: int | None,
    ) -> None:
        """`context` is as the first pass finds it."""
        self._context, self._footprints, self._budgets = context, footprints, budgets
        self._vocabulary = Vocabulary(_RECORDS, _symbols(captured))
        rules = [rules_of(op) for op in dict.fromkeys(node.target for node in captured.graph.nodes)]
        passes = [(each.__name__, each.__code__.co_code) for each in pass_list.PASSES]
        devices = list(map(is_present, context.options.devices))
        ranks = context.script.slots, sorted(map(str, context.script.ragged))
        setting = strategy_cache.setting_of(context, footprints), microbatches, devices, ranks, rules, passes
        self._key = captured.key and f"{captured.key} {setting}"

    def load(self, origin: object) -> Trial | None:
        """`origin` is what its strategy was taken from, if it was not searched for."""
        return disk_cache.read(f"{self._key} {origin}", self._parse) if self._key else None

    def save(self, origin: object, trial: Trial | None) -> Trial | None:
        with contextlib.suppress(NotPlain):
            if trial and self._key:
                settled = {name: getattr(trial.context, name) for name in _SETTLED_BY_PLANNING}
                table = plain_data.write((trial.graph, settled), self._vocabulary)
                disk_cache.write(f"{self._key} {origin}", {"budgets": dict(self._budgets), "table": table})
        return trial

    def _parse(self, entry: Any) -> Trial | None:
        if strategy_cache.has_more_room(self._budgets, entry["budgets"]):
            return None
        graph, settled = plain_data.read(entry["table"], self._vocabulary, self._context.fake_mode)
        trial = price(graph, dataclasses.replace(self._context, **settled), self._footprints, self._budgets)
        return None if trial.overfull else trial
