"""Records the launch of a Triton kernel as one op, which returns new values for the tensors that the kernel writes."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fxplace.capture.libraries.triton_writes import written_parameters
from fxplace.core.machine.streams import selecting
from fxplace.core.sizes import without_repeats

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_library = torch.library.Library("triton_kernel", "DEF")
_library.define("launch(str kernel, Tensor[] tensors, SymInt[] ints, float[] floats) -> Tensor[]")


class _Launch(NamedTuple):
    """All of a launch but its tensors and numbers."""

    kernel: Any
    arguments: tuple[tuple[str | int, Any], ...]
    """By name or position. `Tensor`, `int` and `float` stand for the next of the op's own."""
    storages: tuple[int, ...]
    """For each tensor, the first that shares its memory."""
    written: tuple[int, ...]


_launches: dict[str, _Launch] = {}
_names: dict[str, str] = {}


def record(recorder: "Recorder", kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Call with the recorder's mode on."""
    layers = list(_layers(kernel))
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    if any(isinstance(each, tuple | list) or hasattr(each, "base") for each in given.values()):
        what = f"the Triton kernel `{layers[-1].fn.__name__}` takes a tuple or a descriptor"
        recorder.refuse(what, "Launch it inside a `torch.library.custom_op`.")
    tensors = [each for each in given.values() if isinstance(each, Tensor)]
    names = [name for name, each in named.items() if isinstance(each, Tensor)]
    with recorder.mode_off():
        roots = [recorder.tape.storages[ref] for ref in list(map(recorder.ref_of, tensors))]
    targets = written_parameters(layers[-1].fn)
    launch = _Launch(
        kernel,
        tuple((key, _hole_for(each)) for key, each in given.items()),
        tuple(map(roots.index, roots)),
        tuple(at for at, name in enumerate(names) if name in targets),
    )
    ints = [size for meta in _settings(layers, named) for size in (*(grid(meta) if callable(grid) else grid), 1, 1)[:3]]
    for tensor, root in zip(tensors, roots, strict=True):
        ints += [tensor.storage_offset() if roots.count(root) > 1 else 0, *tensor.stride()]
    ints += [each for each in given.values() if type(each) is int]
    floats = [each for each in given.values() if type(each) is float]
    name = _names.setdefault(repr((id(kernel), launch[1:])), f"{layers[-1].fn.__name__} {len(_names)}")
    _launches[name] = launch
    with torch.no_grad():  # As in eager, autograd does not learn of the writes.
        results = torch.ops.triton_kernel.launch.default(name, tensors, list(map(int, ints)), floats)
        for at, result in zip(launch.written, results, strict=True):
            _distinct(tensors[at].data, tensors[at].stride()).copy_(_distinct(result, tensors[at].stride()))


def _distinct(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return without_repeats(tensor, tuple(strides)) if 0 in strides else tensor


def _hole_for(value: Any) -> Any:
    return Tensor if isinstance(value, Tensor) else type(value) if type(value) in (int, float) else value


def _layers(kernel: Any) -> Iterator[Any]:
    """Its autotuner and heuristics, and last the kernel itself."""
    while hasattr(kernel, "run"):
        yield kernel
        kernel = kernel.fn


def _configs(layers: Sequence[Any]) -> list[dict[str, Any]]:
    return next(([each.all_kwargs() for each in layer.configs] for layer in layers if hasattr(layer, "configs")), [{}])


def _settings(layers: Sequence[Any], named: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """What a grid's function would be given, under each config that an autotuner may choose."""
    defaults = {name: each.default for name, each in inspect.signature(layers[-1].fn).parameters.items()}
    for config in _configs(layers):
        meta = defaults | named | config
        for layer in layers:
            for name, heuristic in vars(layer).get("values", {}).items():
                meta[name] = heuristic(meta)
        yield meta


def _run(name: str, tensors: list[Tensor], ints: list[int], floats: list[float]) -> list[Tensor]:
    launch, numbers = _launches[name], iter(ints)
    configs = _configs(list(_layers(launch.kernel)))
    grids = [tuple(itertools.islice(numbers, 3)) for _ in configs]
    layouts = [(next(numbers), tuple(itertools.islice(numbers, each.dim()))) for each in tensors]
    operands = _as_recorded(launch, tensors, layouts)
    sources: dict[Any, Callable[[], Any]] = {
        Tensor: iter(operands).__next__,
        int: numbers.__next__,
        float: iter(floats).__next__,
    }
    given = {key: sources[each]() if each in (Tensor, int, float) else each for key, each in launch.arguments}

    def grid(meta: dict[str, Any]) -> tuple[int, ...]:
        pairs = zip(grids, configs, strict=True)
        return next(own for own, config in pairs if all(meta.get(key, each) == each for key, each in config.items()))

    with selecting(tensors[0].device):
        args = [each for key, each in given.items() if type(key) is int]
        launch.kernel[grid](*args, **{key: each for key, each in given.items() if type(key) is str})
    is_alone = [launch.storages.count(each) == 1 for each in launch.storages]
    return [
        operands[at].contiguous() if is_alone[at] else operands[at].clone(memory_format=torch.contiguous_format)
        for at in launch.written
    ]


def _as_recorded(launch: _Launch, tensors: list[Tensor], layouts: list[tuple[int, tuple[int, ...]]]) -> list[Tensor]:
    """The kernel was given eager's strides, and may rely on which operands share memory. Written ones are copies."""
    operands = list(tensors)
    for first in set(launch.storages):
        group = [at for at, each in enumerate(launch.storages) if each == first]
        if set(group).isdisjoint(launch.written) and all(tensors[at].stride() == layouts[at][1] for at in group):
            continue
        ends = (_end(tensors[at], *layouts[at]) * tensors[at].itemsize for at in group)
        storage = tensors[first].new_empty(max(ends), dtype=torch.uint8).untyped_storage()
        for at in group:
            offset, strides = layouts[at]
            operands[at] = tensors[at].new_empty(0).set_(storage, offset, tensors[at].shape, strides)
            _distinct(operands[at], strides).copy_(_distinct(tensors[at], strides))
    return operands


def _end(tensor: Tensor, offset: int, strides: Sequence[int]) -> int:
    return offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True))


def _fake(name: str, tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensors[at].new_empty(tensors[at].shape) for at in _launches[name].written]


for _device in ("CUDA", "XPU"):
    _library.impl("launch", _run, _device)
torch.library.register_fake("triton_kernel::launch", _fake, lib=_library)
