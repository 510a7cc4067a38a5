"""Everything private or experimental that fxplace takes from torch, so that an upgrade has one place to look."""

# ruff: noqa: F403
from fxplace.core.torch_compat.compilers import *
from fxplace.core.torch_compat.devices import *
from fxplace.core.torch_compat.modules import *
from fxplace.core.torch_compat.names import *
from fxplace.core.torch_compat.ops import *
from fxplace.core.torch_compat.optimizers import *
from fxplace.core.torch_compat.recording import *
from fxplace.core.torch_compat.sizes import *
from fxplace.core.torch_compat.tensors import *
from fxplace.core.torch_compat.tracing import *
