"""Placement rules: a selector such as `layers.0-15:backward`, and the devices it names."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from fxplace.config.devices import Devices, canonical
from fxplace.errors import PlacementError, suggestion

PHASES = ("forward", "input_grad", "weight_grad", "update")
BACKWARD = ("input_grad", "weight_grad")
_PHASE_WORDS = {"backward": BACKWARD} | {phase: (phase,) for phase in PHASES}
_RANGE = re.compile(r"(\d{1,9})\s*-\s*(\d{1,9})")


@dataclass(frozen=True)
class Rule:
    selector: str
    components: tuple[str, ...]
    phase: str | None
    devices: Devices

    def covers(self, module: str, phase: str) -> bool:
        return (self.phase is None or phase in _PHASE_WORDS[self.phase]) and _selects(self.components, module)


def parse_rule(selector: object, target: object, devices: Sequence[str]) -> Rule:
    if not isinstance(selector, str):
        raise PlacementError(f'the selector {selector!r} is not a string. Write it like "layers.0:backward".')
    module, colon, word = (part.strip() for part in selector.partition(":"))
    phase = word.lower() if colon else None
    if phase is not None and phase not in _PHASE_WORDS:
        raise PlacementError(
            f'the rule "{selector}" names the unknown phase "{word}".{suggestion(phase, _PHASE_WORDS)} '
            f"The phases are {', '.join(_PHASE_WORDS)}."
        )
    components = tuple(component.strip() for component in module.split("."))
    if not all(components):
        raise PlacementError(f'the rule "{selector}" has an empty module name. Use "*" for the whole step.')
    return Rule(selector, components, phase, listed_devices(target, devices, f'the rule "{selector}"'))


def listed_devices(target: object, devices: Sequence[str], who: str) -> Devices:
    """The canonical names in `target`, a device or a list of them, all of which must be in `devices`."""
    names = tuple(canonical(each) for each in (target if isinstance(target, list | tuple) else [target]))
    if not names:
        raise PlacementError(f"{who} has an empty list of devices. Name at least one.")
    for name in names:
        if name not in devices:
            raise PlacementError(
                f'{who} names "{name}", which is not in devices={list(devices)}. Add it there, or name one of those.'
            )
    return names


def last_match(rules: Sequence[Rule], modules: Iterable[str], phase: str) -> Rule | None:
    """The winning rule for something that answers to any of the names in `modules`."""
    names = tuple(modules)
    return next((rule for rule in reversed(rules) if any(rule.covers(name, phase) for name in names)), None)


def require_matches(rules: Sequence[Rule], modules: Collection[str]) -> None:
    for rule in rules:
        if not any(_selects(rule.components, module) for module in ("", *modules)):
            raise PlacementError(f'the rule "{rule.selector}" matches nothing. {_nearest_modules(rule, modules)}')


def _nearest_modules(rule: Rule, modules: Collection[str]) -> str:
    closest = difflib.get_close_matches(".".join(rule.components), [name for name in modules if name], n=2, cutoff=0)
    if not closest:
        return 'The step uses no named module: select "*", or use `fxplace.on`.'
    mended = closest[0].split(".")
    for position, component in enumerate(rule.components[: len(mended)]):
        if _component_matches(component, mended[position]):
            mended[position] = component
    selector = ".".join(mended) + (f":{rule.phase}" if rule.phase else "")
    return f'The closest modules are {" and ".join(sorted(closest))}. Did you mean "{selector}"?'


@functools.lru_cache(maxsize=2**16)
def _selects(components: tuple[str, ...], module: str) -> bool:
    if components == ("*",):
        return True
    path = module.split(".") if module else []
    return len(path) >= len(components) and all(map(_component_matches, components, path))


def _component_matches(component: str, name: str) -> bool:
    if component in ("*", name):
        return True
    span = _RANGE.fullmatch(component)
    return span is not None and name.isdecimal() and int(span[1]) <= int(name) <= int(span[2])
