"""A graph's fingerprint, which is the same in every process."""

import hashlib

from torch import fx

from fxplace.core import ir
from fxplace.core.sizes import shape_of, strides_of
from fxplace.core.torch_compat import OpOverload


def digest(graph: fx.Graph) -> str:
    """Of its ops, their arguments, their devices and the layouts of their results."""
    listing = [
        (
            str(node.target) if isinstance(node.target, OpOverload) else ir.op_name(node),
            node.args,
            {key: value for key, value in node.kwargs.items() if key != "device"},
            node.meta.get("device"),
            [(shape_of(each), strides_of(each), each.dtype) for each in ir.tensors_of(node)],
        )
        for node in ir.values(graph)
    ]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:15]
