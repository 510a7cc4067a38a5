"""Finds the optimizers that no step calls, as a framework's is. Nothing leads from a parameter to its optimizer."""

import gc
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def optimizers_over(tensors: Iterable[Tensor]) -> list[Optimizer]:
    """It looks at every object in the process, which takes about a tenth of a second."""
    wanted = set(map(id, tensors))
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    is_optimizer = set(kinds).__contains__
    return [
        each
        for each in gc.get_objects()
        if is_optimizer(type(each))
        # A wrapper has no groups of its own.
        and any(
            id(parameter) in wanted for group in vars(each).get("param_groups", ()) for parameter in group["params"]
        )
    ]
