"""A device kernel for each aten op: check the devices, run the CPU kernel on the same bytes, book the accesses."""

import functools

import torch

from . import memory, storages, streams, transfers
from .current import device_index, selected

_Key = torch._C.DispatchKey
_CPU_AUTOCAST = torch._C.DispatchKeySet(_Key.AutocastCPU)
_TAKE_HOST_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
# On a backend of its own, torch sends these to stubs that raise.
_CONVOLUTIONS = {"convolution", "_convolution", "convolution_backward"}
_HOST = -1


class _Call:
    """The tensors of one call, on their way to the CPU kernel and back."""

    __slots__ = ("devices", "mutated", "owners", "reads", "writes")

    def __init__(self):
        self.devices, self.reads, self.writes = set(), [], []
        self.mutated = {}  # id of a host view -> the device tensor and that view
        self.owners = {}  # id of a host storage -> a device tensor over it

    def to_host(self, value, is_written, may_be_on_host):
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                if is_written or (value.dim() and not may_be_on_host):
                    self.devices.add(_HOST)
                return value
            storage = value.untyped_storage()
            view = storages.over_storage(storage.host, value)
            self.devices.add(storage.block.device)
            self.owners[id(storage.host)] = value
            if is_written:
                self.writes.append(storage.block)
                self.mutated[id(view)] = value, view
            else:
                self.reads.append(storage.block)
            return view
        if isinstance(value, list | tuple):
            return [self.to_host(item, is_written, may_be_on_host) for item in value]
        if isinstance(value, torch.device):
            self.devices.add(_HOST if value.type == "cpu" else device_index(value))
            return storages.CPU
        return value

    def only_device(self, op_name):
        if len(self.devices) > 1:
            names = " and ".join("cpu" if index == _HOST else f"sim:{index}" for index in sorted(self.devices))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op_name} got {names}.")
        return next(iter(self.devices))

    def to_device(self, value, device):
        if isinstance(value, torch.Tensor):
            if id(value) in self.mutated:
                return self.mutated[id(value)][0]
            host = value.untyped_storage()
            if id(host) in self.owners:
                return storages.laid_out_like(self.owners[id(host)], value)
            tensor = self.owners[id(host)] = storages.adopt(value, device)
            self.writes.append(tensor.untyped_storage().block)
            return tensor
        if isinstance(value, list | tuple):
            return type(value)(self.to_device(item, device) for item in value)
        return value


def _checked_kernel(op):
    name, schema = str(op), op._schema
    roles = {
        argument.name: (
            argument.alias_info is not None and argument.alias_info.is_write,
            argument.name == "indices" and schema.name in _TAKE_HOST_INDICES,
        )
        for argument in schema.arguments
    }
    # CUDA has to read a value back to finish these. Indexing does so only for masks, so it earns no credit.
    blocks_host = schema.name != "aten::index" and bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    )

    def kernel(*args, **kwargs):
        call = _Call()
        # Its schema says that it writes the running statistics, which it does only in training.
        only_reads = name == "aten._native_batch_norm_legit.default" and not args[5]
        args = [
            call.to_host(value, is_written and not only_reads, is_index)
            for value, (is_written, is_index) in zip(args, roles.values(), strict=False)
        ]
        kwargs = {key: call.to_host(value, *roles[key]) for key, value in kwargs.items()}
        device = call.only_device(name)
        with torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
            try:
                result = op._op(*args, **kwargs)
            finally:
                # A kernel may move an output's bytes and then raise.
                for tensor, view in call.mutated.values():
                    storages.follow_resize(tensor, view)
        result = call.to_device(result, device)
        clock = memory.launch(name, selected.streams[device], call.reads, call.writes)
        if blocks_host:
            transfers.synchronize(clock)
        return result

    return kernel


def _set_empty(tensor):
    return tensor.set_(tensor.new_empty(0))


def _may_swap_data(tensor, other):
    # As between the CPU and CUDA. Otherwise Module.to would replace parameters and untie shared ones.
    return all(each.device.type in ("cpu", "sim") and each.layout == torch.strided for each in (tensor, other))


_OWN_KERNELS = {
    "_copy_from": transfers.copy_from,
    "_to_copy": transfers.to_copy,
    "_has_compatible_shallow_copy_type": _may_swap_data,
    "record_stream": streams.record_stream,
    "set_": _set_empty,
}


def _kernel_for(name):
    """The kernel for an aten overload, or None where torch's own decomposition serves."""
    if name in _OWN_KERNELS:
        return _OWN_KERNELS[name]
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    packet, _, overload = name.partition(".")
    if has_kernel("CompositeImplicitAutograd"):
        return None
    # These decompose by wrapping the scalar in a tensor, which reaches Python as a number that few ops accept.
    wraps_scalar = "Scalar" in overload and has_kernel("CompositeExplicitAutograd") and "_foreach" not in packet
    if not (has_kernel("CPU") or wraps_scalar or name in _CONVOLUTIONS):
        return None
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if op.is_view or packet in ("set_", "is_set_to"):
        return functools.partial(op.redispatch, storages.CPU_KEYS)
    return _checked_kernel(op)


def register(library: torch.library.Library) -> None:
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace == "aten" and (kernel := _kernel_for(name)):
            library.impl(name, kernel, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", _may_swap_data, "AutogradPrivateUse1")
    for key in ("Conjugate", "Negative"):  # Their fallbacks resolve the flag by a copy, which would come here again.
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
