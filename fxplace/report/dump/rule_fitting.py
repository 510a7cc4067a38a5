"""Finds a short list of rules that puts everything where the plan has it.

Rules come in layers, from those with no phase to those with the narrowest. Each layer corrects what the
earlier ones get wrong, with the fewest rules over the module tree.
"""

import functools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxplace.config.devices import Devices
from fxplace.config.placement_file import format_rules
from fxplace.config.rules import BACKWARD, PHASES, Rule, last_match
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.report.dump.demands import Demand, demands_of
from fxplace.report.module_tree import Branch, as_range, grow_tree, is_index
from fxplace.report.wording import module_label

_LAYERS: dict[str | None, tuple[str, ...]] = {None: PHASES, "backward": BACKWARD} | {each: (each,) for each in PHASES}
_MISS = 1e5
_LEFT_TO_FOLLOW = 2.5
"""Ops that would follow their inputs are worth a few rules, since a rule leaves the planner no choice."""
_INDEX_RULE = 1 / 64
"""Rules for numbered siblings merge into ranges, so they are nearly free. Any other rule costs 1."""
_MOST_NAMES = 6

_Path = tuple[str, ...]


class _Fit(NamedTuple):
    cost: float
    rules: list[tuple[_Path, Devices]]
    """With paths from the branch that they were fitted to."""


def as_placement_file(plan: CompiledPlan) -> str:
    demands = demands_of(plan)
    rules: list[Rule] = []
    for word, phases in _LAYERS.items():
        rules += _Layer(word, [demand for demand in demands if demand.phase in phases], rules).rules()
    rules = _with_shared_names_settled(rules, demands)
    remarks = _remarks(plan, [each for each in demands if each.devices is None or _price(each, rules) == _MISS])
    comment = "".join(f"# {line}\n" for remark in remarks for line in textwrap.wrap(remark, 118))
    return comment + format_rules((rule.selector, rule.devices) for rule in rules)


class _Layer:
    def __init__(self, word: str | None, demands: list[Demand], earlier: Sequence[Rule]) -> None:
        self._word = word
        self._demands: dict[str, list[Demand]] = defaultdict(list)
        for demand in sorted(demands, key=lambda demand: PHASES.index(demand.phase)):
            if word is None and demand.on:
                continue
            # Later layers can move a module's other phases, but nothing takes back a rule for any of its names.
            for name in demand.names if demand.devices is None else demand.names[:1]:
                own = self._demands[name]
                if not own or demand.phase == own[0].phase or demand.devices is None:
                    own.append(demand)
        self._unmet = {
            name: max((_price(each, earlier) for each in own), default=0.0) for name, own in self._demands.items()
        }
        self._fit = functools.cache(self._cheapest)
        self._choices = functools.cache(self._devices_below)

    def rules(self) -> list[Rule]:
        fitted = self._fit(grow_tree(self._demands), None).rules
        return [_rule(path, self._word, devices) for path, devices in fitted]

    def _cheapest(self, branch: Branch, inherited: Devices | None) -> _Fit:
        """The best rules for a branch that this layer's rules above it put on `inherited`."""
        fits = [self._below(branch, inherited)]
        price = _INDEX_RULE if is_index(branch.name.rpartition(".")[2]) else 1
        for devices in self._choices(branch) if _is_selectable(branch.name) else ():
            below = self._below(branch, devices)
            fits.append(_Fit(below.cost + price, [((), devices), *below.rules]))
        return min(fits, key=lambda fit: fit.cost)

    def _devices_below(self, branch: Branch) -> list[Devices]:
        own = [demand.devices for demand in self._demands.get(branch.name, ()) if demand.devices]
        return list(dict.fromkeys(own + [each for child in branch.children.values() for each in self._choices(child)]))

    def _below(self, branch: Branch, devices: Devices | None) -> _Fit:
        if devices is None:
            own = self._unmet.get(branch.name, 0.0)
        else:
            missed = [demand for demand in self._demands.get(branch.name, ()) if not demand.accepts(devices)]
            # A wide layer leaves work to the narrower ones, rather than cover ops that must stay free.
            is_too_wide = len(_LAYERS[self._word]) > 1 and any(demand.devices is None for demand in missed)
            own = _MISS**2 if is_too_wide else _MISS if missed else 0.0
        fits = {segment: self._fit(child, devices) for segment, child in branch.children.items()}
        return _Fit(own + sum(fit.cost for fit in fits.values()), _merged(branch, fits))


def _price(demand: Demand, rules: Sequence[Rule]) -> float:
    if demand.is_met(rules):
        return 0.0
    return _LEFT_TO_FOLLOW if demand.is_follower and not last_match(rules, demand.names, demand.phase) else _MISS


def _merged(branch: Branch, fits: dict[str, _Fit]) -> list[tuple[_Path, Devices]]:
    """One rule for the children that want the same. Of two rules that overlap, the deeper stays the later."""
    wanted: dict[tuple[_Path, Devices], list[str]] = defaultdict(list)
    for segment, fit in fits.items():
        for rule in fit.rules:
            wanted[rule].append(segment)
    position = {segment: index for index, segment in enumerate(fits)}
    rules = [
        (position[first], ((pattern, *path), devices))
        for (path, devices), segments in wanted.items()
        for first, pattern in _patterns(branch, segments)
    ]
    rules.sort(key=lambda entry: (len(entry[1][0]), entry[0]))
    return [rule for _, rule in rules]


def _patterns(branch: Branch, segments: list[str]) -> Iterator[tuple[str, str]]:
    """Segments, ranges or a wildcard that cover just these children, each with the first child that it covers."""
    # At the top, a wildcard would also cover the code outside any module.
    if branch.name and len(segments) == len(branch.children) > 1:
        yield segments[0], "*"
        return
    yield from ((segment, segment) for segment in segments if not is_index(segment))
    chosen = set(filter(is_index, segments))
    run: list[str] = []
    for segment in [*branch.numbered(), ""] if chosen else ():
        if segment in chosen:
            run.append(segment)
        elif run:
            yield run[0], as_range(run)
            run = []


def _with_shared_names_settled(rules: list[Rule], demands: list[Demand]) -> list[Rule]:
    """Something with several names obeys the last rule for any of them, so its own rule may have to come again."""
    for demand in demands:
        if len(demand.names) > 1 and demand.devices and _is_selectable(demand.names[0]) and not demand.is_met(rules):
            longer = [*rules, _rule(tuple(filter(None, demand.names[0].split("."))), demand.phase, demand.devices)]
            if all(other.is_met(longer) or not other.is_met(rules) for other in demands):
                rules = longer
    return rules


def _rule(path: _Path, word: str | None, devices: Devices) -> Rule:
    segments = path or ("*",)
    return Rule(".".join(segments) + (f":{word}" if word else ""), segments, word, devices)


def _is_selectable(module: str) -> bool:
    """Whether the name, read as a selector, means just this module."""
    return not module or all(
        segment == segment.strip() and not re.search(r"^\*?$|^\d+\s*-\s*\d+$|[:\ud800-\udfff]", segment)
        for segment in module.split(".")
    )


def _remarks(plan: CompiledPlan, unexpressed: list[Demand]) -> list[str]:
    strategy = plan.strategy
    schedule = "auto" if strategy.in_flight else strategy.schedule
    settings = f'microbatches={strategy.microbatches}, schedule="{schedule}"'
    remarks = [
        f"Rules give devices only. For the same plan, keep your other settings and pass {settings}.",
        "Selectors cannot express `fxplace.on`, which stays in your code and beats these rules, nor one module's "
        "own ops on several devices. Ops that no rule covers follow the layer that feeds them.",
    ]
    if names := list(dict.fromkeys(module_label(demand.names[0]) for demand in unexpressed)):
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        remarks.append(f"No rule fits some ops of {', '.join(names[:_MOST_NAMES])}{more}, so they may land elsewhere.")
    if strategy.has_all_cores:
        remarks.append("This plan gave one host worker all the cores. Under any rule, the workers divide them.")
    return remarks
