"""What is used as torch has it, but from a private module."""

from torch import _foreach_add_ as add_each_
from torch import _foreach_copy_ as copy_each_
from torch._C import _current_autograd_node as current_autograd_node
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import with_effects
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for as contiguous_strides
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._device import _device_constructors as factory_functions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import FloorDiv

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "OpOverload",
    "ShapeEnv",
    "SymNode",
    "TorchDispatchMode",
    "add_each_",
    "contiguous_strides",
    "copy_each_",
    "current_autograd_node",
    "enable_python_dispatcher",
    "factory_functions",
    "make_fx",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "with_effects",
]
