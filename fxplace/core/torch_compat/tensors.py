"""Tensors and autograd."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.utils._pytree import keystr, tree_flatten_with_path


def next_sequence_number() -> int:
    """The number that the next autograd node made on this thread will get."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(autograd_node: Any) -> int:
    return int(autograd_node._sequence_nr())


def saved_tensor_hooks() -> tuple[Any, ...]:
    """The innermost pair, if there is one."""
    return tuple(torch._C._autograd._top_saved_tensors_default_hooks(True) or ())


def has_accumulator_hooks(leaf: Tensor) -> bool:
    """Whether Python hooks sit on the autograd node that adds to its `.grad`. A new hook joins their table."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(lambda *_: None) as after, node.register_prehook(lambda *_: None) as before:
        return len(after.hooks_dict_ref() or ()) + len(before.hooks_dict_ref() or ()) > 2


def backward_retains_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


TensorBase = torch._C.TensorBase
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hook_tables(tensor: Tensor) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def without_torch_functions() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def with_torch_functions() -> contextlib.AbstractContextManager[Any]:
    return torch._C._EnableTorchFunction()


def without_subclasses() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A clone that shares the memory until either side is written. None if something else may point to that memory."""
    if tensor.layout is not torch.strided or tensor.device.type not in ("cpu", "cuda"):
        return None
    try:
        return torch._lazy_clone(tensor) if tensor.untyped_storage().resizable() else None
    except RuntimeError:  # Its allocator keeps a record of its own, as that for pinned memory does.
        return None


def leaves_by_path(value: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(value)[0]}


def unknown_to_the_allocator(tensor: Tensor) -> Tensor:
    """An alias that keeps nothing alive, and on which `record_stream` does nothing."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), tensor.device, own.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """Point `tensor` at `data`, on any device, keeping its identity, attributes and hooks."""
    if torch._has_compatible_shallow_copy_type(tensor, data):
        tensor.data = data
        return
    # `torch.utils.swap_tensors` would refuse the weak references that RNN modules keep to their weights.
    hooks = {name: getattr(tensor, name) for name in TENSOR_HOOKS}
    torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
    for name, table in hooks.items():
        if table is not None:
            setattr(tensor, name, table)


def flatten_together(tensors: Sequence[Tensor]) -> Tensor:
    """Their elements, end to end. One contiguous tensor alone is not copied."""
    return _flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def cut_apart(flat: Tensor, forms: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of `flat`, end to end, with the shapes of `forms`."""
    return _unflatten_dense_tensors(flat, forms)  # type: ignore[no-any-return]


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """In place. On the host it costs nothing to see that there is nothing to do."""
    if not (factor.is_cpu and factor.item() == 1):
        torch._foreach_mul_(tensors, factor)
