"""All that a capture replaces, for its own thread and until it ends.

Besides these, `Discovery` patches attribute access on the class of each object that the step reaches.
"""

import builtins
import functools
import importlib
import json
import logging
import math
import os
import queue
import random
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.ao import quantization

from fxplace.capture.effects import draws
from fxplace.capture.effects.cached_functions import CachedFunctions
from fxplace.capture.effects.first_use import FirstUse
from fxplace.capture.effects.replay import Effects
from fxplace.capture.python.discovery import Discovery
from fxplace.capture.python.patches import Patches
from fxplace.capture.recorder import Recorder
from fxplace.capture.stand_ins import identity, scalars
from fxplace.capture.stand_ins.optimizer_proxies import OptimizerProxies, zero_module_grad
from fxplace.capture.tensors import function_mode, stock_functions
from fxplace.capture.tensors.dispatch_mode import DispatchMode
from fxplace.core import torch_compat

Replacement = Callable[..., Any]
"""It is given the original first."""
_PROGRESS = ("update", "set_description", "set_description_str", "set_postfix", "set_postfix_str", "refresh", "reset")
_SIZE_ARITHMETIC = (
    *("add", "sub", "mul", "mod", "int_floordiv", "sym_max", "sym_min"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "sym_not"),
)
_MATH = ("exp", "log", "log2", "log10", "sqrt", "cos", "sin", "tanh", "pow", "isfinite", "isnan", "isinf")


@dataclass
class PatchTable:
    recorder: Recorder
    discovery: Discovery
    proxies: OptimizerProxies
    effects: Effects
    draws: draws.Draws
    cached: CachedFunctions
    first_use: FirstUse
    functions: function_mode.FunctionMode
    ops: DispatchMode

    def install(self, patches: Patches) -> dict[str, Callable[..., Any]]:
        """Returns the versions of the builtins for `builtin_calls`."""
        for owner, name, replacement in self._attributes():
            patches.patch(owner, name, replacement)
        deferring = {id(each): patches.redirected(each, scalars.deferred) for each in map(vars(math).get, _MATH)}
        deferring[id(math)] = types.SimpleNamespace(  # type: ignore[assignment]
            **{name: deferring.get(id(each), each) for name, each in vars(math).items()}
        )
        patches.rules += [
            lambda value: deferring.get(id(value)),
            self.proxies.stand_in,
            self.effects.stand_in,
            self.draws.stand_in,
            self.cached.stand_in,
        ]
        return {name: patches.redirected(getattr(builtins, name), each) for name, each in self._builtins().items()}

    def _builtins(self) -> dict[str, Replacement]:
        return {
            "float": scalars.deferred,
            "int": scalars.deferred,
            "len": functools.partial(identity.length, self.recorder),
            "type": functools.partial(identity.type_of, self.recorder),
            "id": functools.partial(identity.id_of, self.recorder),
            **dict.fromkeys(("getattr", "hasattr", "vars"), self.discovery.asking_by_name),
        }

    def _attributes(self) -> Iterator[tuple[Any, str, Replacement]]:
        # torch
        yield nn.Module, "zero_grad", zero_module_grad
        yield nn.Module, "_apply", self.functions.convert_module
        yield nn.DataParallel, "forward", self.functions.data_parallel
        yield nn.RNNBase, "flatten_parameters", lambda *_: None
        yield torch_compat.BATCH_NORM, "forward", stock_functions.batch_norm
        yield *torch_compat.PACKED_FIELDS, stock_functions.packed_fields
        yield quantization.FusedMovingAvgObsFakeQuantize, "forward", self.first_use.fake_quantize
        yield torch.autocast, "__init__", self.functions.make_autocast
        yield torch, "cond", lambda _, pred, true_fn, false_fn, operands=(): (true_fn if pred else false_fn)(*operands)
        yield torch, "get_rng_state", self.ops.draw_position
        yield torch, "set_rng_state", self.ops.rewind_draws
        yield torch.SymBool, "__bool__", self.functions.branch_on_size
        for kind in (torch.SymInt, torch.SymFloat):
            yield kind, "__getattribute__", function_mode.size_attribute
            for name in ("__hash__", "__format__", "__repr__"):
                yield kind, name, functools.partial(function_mode.as_plain_number, name)
        yield from ((torch_compat.SymNode, name, self.functions.size_arithmetic) for name in _SIZE_ARITHMETIC)
        # State
        yield builtins, "__import__", self.discovery.importing
        yield importlib, "import_module", self.discovery.importing
        yield type(os.environ), "__getitem__", self.effects.environment_variable
        # Input
        yield from ((time, name, self.draws.clock) for name in draws.CLOCKS)
        for module in (random, np.random):
            yield from ((module, name, self.draws.draw) for name in draws.functions_of(module))
        # Output
        yield builtins, "print", self.effects.print
        yield logging.Logger, "isEnabledFor", self.effects.is_enabled_for
        yield logging.Logger, "_log", self.effects.log
        yield warnings, "warn", self.effects.warn
        yield json, "dumps", self.effects.dumps
        yield queue.Queue, "put", self.effects.on_old_object
        if "tqdm" in sys.modules:
            for kind in (kinds := [sys.modules["tqdm"].tqdm]):
                kinds += kind.__subclasses__()
                yield from ((kind, name, self.effects.on_old_object) for name in _PROGRESS if name in vars(kind))
            yield kinds[0], "write", self.effects.always
        # Frameworks, of which none is imported for this.
        if capturing := sys.modules.get("transformers.utils.output_capturing"):
            yield capturing, "install_all_output_capturing_hooks", self.first_use.install_hooks
        if schedulers := sys.modules.get("accelerate.scheduler"):
            yield schedulers.AcceleratedScheduler, "step", self.proxies.step_wrapped_scheduler
        for module in filter(None, map(sys.modules.get, ("pytorch_lightning", "lightning.pytorch"))):
            yield from ((module.LightningModule, name, self.effects.always) for name in ("log", "log_dict"))
