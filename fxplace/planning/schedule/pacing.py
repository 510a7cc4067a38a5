"""Keeps fetched weights from arriving long before they are needed."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from fxplace.planning.schedule.tasks import Bundle, Task


def pace_weights(
    tasks: Sequence[Task], bundles: Sequence[Bundle], on_data: Collection[Any], prefetches: bool, microbatches: int
) -> None:
    """Give each task its window, and hold back the fetches for a window until the one before it is under way.

    `on_data` has the nodes that do not follow from weights alone. `microbatches` share each fetch.
    """
    is_supply = [not any(node in on_data for node in task.nodes) for task in tasks]
    readers = defaultdict(list)
    for index, task in enumerate(tasks):
        for bundle in task.inputs:
            readers[bundles[bundle].producer].append(index)
    # A window stays open until the last reader of what its first task has fetched. Later fetches do not prolong it:
    # recomputed stretches overlap in a chain, which would make one window of the whole backward.
    window, open_until, last_of = 1, -1, {}
    recomputed_until = -1
    for index, task in enumerate(tasks):
        if is_supply[index]:
            continue
        fetches = [bundle for bundle in task.inputs if _is_fetch(bundles[bundle].producer, tasks, is_supply)]
        if task.kind == "compute" and fetches and task.role != "update" and index > max(open_until, recomputed_until):
            window += 1
            later = (reader for bundle in fetches for reader in readers[bundles[bundle].producer])
            open_until = max(each for each in later if not is_supply[each])
        task.window = window
        # Nor does it end within a stretch, or every micro-batch would hold what it has just recomputed.
        if len(task.devices) < microbatches:
            recomputed = (bundle for bundle in task.outputs if _has_recomputed_activations(bundles[bundle]))
            later = (reader for bundle in recomputed for reader in readers[index] if bundle in tasks[reader].inputs)
            recomputed_until = max([recomputed_until, *later])
        if task.kind == "compute" and task.role != "update" and not task.is_setup and task.work.any():
            last_of[window] = index
    for index, task in reversed(list(enumerate(tasks))):
        if is_supply[index] and task.kind != "load":
            task.window = min((tasks[reader].window for reader in readers[index]), default=window)
            earlier = last_of.get(task.window - 1 - prefetches, index)
            task.after += [earlier] * (earlier < index)


def _is_fetch(index: int, tasks: Sequence[Task], is_supply: Sequence[bool]) -> bool:
    return is_supply[index] and tasks[index].kind != "load"


def _has_recomputed_activations(bundle: Bundle) -> bool:
    return bundle.kind == "each" and any(value.meta.get("is_recomputed") for value in bundle.values)
