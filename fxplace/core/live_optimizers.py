"""Finds the optimizers that no step calls, as a framework's is. Nothing leads from a parameter to its optimizer."""

import gc
import itertools
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def optimizers_over(tensors: Iterable[Tensor]) -> list[Optimizer]:
    """It looks at every object in the process, which takes about a tenth of a second."""
    wanted = set(map(id, tensors))
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    objects = gc.get_objects()
    found = itertools.compress(objects, map(set(kinds).__contains__, map(type, objects)))
    return [each for each in found if not wanted.isdisjoint(map(id, parameters_of(each)))]


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers, which have no groups or state of their own."""
    inner = [each for name in ("optimizer", "_optimizer") if isinstance(each := vars(optimizer).get(name), Optimizer)]
    return unwrapped(inner[0]) if inner and "param_groups" not in vars(optimizer) else optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Empty for a wrapper, which has no groups of its own."""
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]
