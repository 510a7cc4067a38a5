"""The names under which selectors know the step's modules and tensors."""

from collections.abc import Mapping

from torch import nn

from fxplace.capture.tensors.fake_inputs import FakeInput
from fxplace.core.script import Slot, SlotKind
from fxplace.core.sizes import expression


def name_modules(found: Mapping[nn.Module, str], models: Mapping[str, nn.Module]) -> dict[nn.Module, list[str]]:
    """Each module's names, the one to show first. `found` maps modules to the variables that led to them.

    A step's only model goes by its `named_modules()` names. Where there are several, each also has the name of
    its variable in front, unless `models` gives it one.
    """
    roots = _unnamed_roots(found, models)
    with_weights = list(filter(_has_weights, roots))
    prefixes = list(models.items())
    for root in sorted(roots, key=lambda root: root not in with_weights):
        if with_weights != [root]:
            prefixes.append((found[root].rpartition(".")[2].translate(str.maketrans("[", ".", "]'\"")), root))
        if root in with_weights:
            prefixes.append(("", root))
    names: dict[nn.Module, list[str]] = {}
    for prefix, root in prefixes:
        for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            names.setdefault(module, []).append(name)
    return names


def helpers(found: Mapping[nn.Module, str], models: Mapping[str, nn.Module]) -> set[nn.Module]:
    """The weightless modules that belong to no model. Where a layer calls one, it counts as that layer's own code."""
    return {root for root in _unnamed_roots(found, models) if not _has_weights(root)}


def _unnamed_roots(found: Mapping[nn.Module, str], models: Mapping[str, nn.Module]) -> list[nn.Module]:
    named = {module for model in models.values() for module in model.modules()}
    inner = {child for module in found for child in module.children()}
    return [module for module in found if module not in inner and module not in named]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def describe_slots(
    fakes: list[FakeInput], names: Mapping[nn.Module, list[str]], argument_of: Mapping[int, str]
) -> list[Slot]:
    tensor_names: dict[int, list[str]] = {}
    for module, module_names in names.items():
        members = (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False),
        )
        for key, tensor in members:
            tensor_names.setdefault(id(tensor), []).extend(f"{name}.{key}".lstrip(".") for name in module_names)
    slots = []
    for index, fake_input in enumerate(fakes):
        real, own_names = fake_input.real, tuple(tensor_names.get(id(fake_input.real), ()))
        kind: SlotKind = "buffer" if own_names else "argument" if index in argument_of else "other"
        slots.append(
            Slot(
                name=own_names[0] if own_names else fake_input.name,
                kind="parameter" if isinstance(real, nn.Parameter) or fake_input.is_optimized else kind,
                device=real.device,
                shape=tuple(map(expression, fake_input.layout[0])),
                itemsize=real.itemsize,
                names=own_names,
                argument=argument_of.get(index),
            )
        )
    return slots
