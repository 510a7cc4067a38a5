"""Makes each piece of the trace functional, and strings the pieces into one joint graph."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from functorch.compile import aot_function  # type: ignore[import-untyped]
from torch import Tensor, fx
from torch.fx import traceback as fx_traceback

from fxplace.capture.graph.out_of_place import ALIASES, rewrite_out_of_place
from fxplace.capture.graph.split_at_commits import Subtrace, split_at_commits
from fxplace.capture.tracing.dispatch_mode import Tag
from fxplace.capture.tracing.trace_log import Piece, TraceLog
from fxplace.core import ir, torch_compat
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.script import Read
from fxplace.core.sizes import is_contiguous, memory_order, varies
from fxplace.errors import CaptureError

aten = torch.ops.aten


class JointGraph:
    """Its nodes carry `val`, and either `read` or `tag`. Stores and updates also carry `commit` and `slot`."""

    def __init__(self, raw: fx.GraphModule, log: TraceLog, fake_mode: torch_compat.FakeTensorMode) -> None:
        self.graph = ir.Graph()
        self.constants: dict[str, Any] = {}
        self._raw = raw
        self._log = log
        self._fake_mode = fake_mode
        self._placeholders: dict[Read, fx.Node] = {}
        self._written: dict[int, int] = {}
        """Slot -> the number of commits after which its content last changed."""
        self._effects: list[fx.Node] = []
        carried: dict[fx.Node, fx.Node] = {}
        for position, subtrace in enumerate(split_at_commits(raw.graph, log)):
            carried = self._add_piece(position, subtrace, log.pieces[position], carried)
        self.graph.output(self._effects)

    def _add_piece(
        self, position: int, subtrace: Subtrace, piece: Piece, carried: dict[fx.Node, fx.Node]
    ) -> dict[fx.Node, fx.Node]:
        inputs = {
            node: carried[node] if read is None else self._read(read, node.meta["val"])
            for node, read in subtrace.inputs.items()
        }
        outputs, mutated = (
            self._inline(subtrace, inputs) if subtrace.nodes else ([inputs[node] for node in _results(subtrace)], {})
        )
        stores = {
            store.key: self._store(value, store.key, store.slot, position, store.source)
            for store, value in zip(piece.stores, outputs, strict=False)
        }
        for node, value in mutated.items():
            if (read := subtrace.inputs[node]) is not None:
                key = self._log.new_key()
                stores[key] = self._store(value, key, read.index, position, piece.source)
                if read.kind == "grad":
                    piece.commit.grad_data[read.index] = key
                else:
                    piece.commit.data[read.index] = key
                    self._written[read.index] = position + 1
        self._add_updates(position, piece, stores)
        return dict(zip(subtrace.carried, outputs[len(subtrace.stored) :], strict=True))

    def _read(self, read: Read, value: Tensor) -> fx.Node:
        fake_input = self._log.fakes.all[read.index] if read.kind == "tensor" else None
        if fake_input and read.index in self._log.arguments and not fake_input.is_optimized:
            # No optimizer can reach an argument, so work on it need not wait for a commit.
            read = read._replace(commit=self._written.get(read.index, 0))
        if read not in self._placeholders:
            node = self._placeholders[read] = self.graph.placeholder(f"{read.kind}_{read.index}_{read.commit}")
            with self._fake_mode:
                node.meta = {"val": value.detach(), "read": read}
        return self._placeholders[read]

    def _store(self, value: fx.Node, key: int, slot: int | None, commit: int, source: str) -> fx.Node:
        node = self.graph.call_function(ir.store, (value, key))
        node.meta = {"val": value.meta["val"], "slot": slot, "commit": commit, "source": source}
        self._effects.append(node)
        return node

    def _add_updates(self, position: int, piece: Piece, stores: dict[int, fx.Node]) -> None:
        call = piece.commit.call
        if call is None or call.method != "step":
            return
        with_grad = set(piece.grads.values())
        for slot in call.slots:
            if slot in with_grad:
                fake_input = self._log.fakes.all[slot]
                key = piece.commit.grads.get(slot, piece.commit.grad_data.get(slot))
                grad = self._read(Read("grad", slot, position), fake_input.fake) if key is None else stores[key]
                parameter = self._read(Read("tensor", slot, position), fake_input.fake)
                node = self.graph.call_function(ir.update, (parameter, grad))
                node.meta = {"val": parameter.meta["val"], "slot": slot, "commit": position, "source": piece.source}
                self._effects.append(node)

    def _inline(
        self, subtrace: Subtrace, inputs: dict[fx.Node, fx.Node]
    ) -> tuple[list[fx.Node], dict[fx.Node, fx.Node]]:
        """Copy the piece's functional form into the joint graph. Returns its results and its mutated inputs."""
        examples = [node.meta["val"] for node in inputs]
        if not all(isinstance(example, Tensor) or varies(example) for example in examples):
            raise CaptureError(
                "a size that depends on the data is used on both sides of `optimizer.step()`. "
                "Compute what needs it before the optimizer runs."
            )
        module, graph = self._raw, rewrite_out_of_place(subtrace, self._fake_mode)
        if graph is None:
            module = self._functionalize(
                subtrace, [getattr(value, "meta", {}).get("val", value) for value in inputs.values()]
            )
            graph = module.graph
            _drop_effect_tokens(graph, len(inputs))
        placeholders = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        copies: dict[Any, Any] = {node: inputs[raw] for node, raw in placeholders.items()}
        mutated = {}
        tag = Tag()
        for node in ir.values(graph):
            if node.target is aten.copy_.default:
                copies[node] = mutated[placeholders[ir.operand(node)]] = copies[node.args[1]]
            elif node.target in ALIASES:
                copies[node] = copies[ir.operand(node)]
            elif varies(node.meta.get("val")):  # A size is no node of the joint graph, but a constant in its arguments.
                copies[node] = node.meta["val"]
            elif node.op != "placeholder":
                tag = node.meta.get("custom", {}).get("fxplace", tag)
                copy = copies[node] = self.graph.node_copy(node, copies.__getitem__)
                copy.meta = {"val": node.meta.get("val"), "tag": tag}
                # A check has no result, and an unused draw still moves the generator on.
                if ir.is_random(copy) or ir.op_name(copy) == "_assert_async" or node.meta.get("has_effect"):
                    self._effects.append(copy)
                if node.op == "get_attr":
                    copy.target = f"constant_{len(self.constants)}"
                    self.constants[copy.target] = operator.attrgetter(str(node.target))(module)
        results: Any = graph.output_node().args[0]
        return [copies[node] for node in results[: len(_results(subtrace))]], mutated

    def _functionalize(self, subtrace: Subtrace, examples: list[Any]) -> fx.GraphModule:
        def run(*inputs: Any) -> list[Any]:
            values = dict(zip(subtrace.inputs, inputs, strict=True))
            for node in subtrace.nodes:
                with fx_traceback.annotate({"fxplace": node.meta.get("tag", Tag())}):
                    values[node] = self._run_node(node, values)
            return [values[node] for node in _results(subtrace)]

        def take(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
            raise _Functionalized(module)

        shape_env: Any = self._fake_mode.shape_env
        compiled = aot_function(
            run, take, decompositions={aten.bernoulli.p: _bernoulli}, keep_inference_input_mutations=True
        )
        with contextlib.ExitStack() as stack:
            for context in (torch.no_grad(), fx_traceback.preserve_node_meta(), torch_compat.without_autocast()):
                stack.enter_context(context)
            stack.enter_context(torch_compat.keeping_linalg_checks())
            stack.enter_context(torch_compat.keeping_triton_ops())
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
            with self._fake_mode:
                # Separate storages, because what is carried over no longer aliases anything.
                fresh = [
                    torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device)
                    if isinstance(each, Tensor)
                    else each
                    for each in examples
                ]
            try:
                compiled(*fresh)
            except _Functionalized as done:
                return done.module
        raise AssertionError("AOTAutograd never handed over its graph")

    def _run_node(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._raw)
        if node.target in ALIASES:
            return values[ir.operand(node)]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        op: Any = node.target
        # AOTAutograd would take upsampling apart into far slower gathers. A trace with symbols has seen to that.
        is_kept = traits.has(op, Trait.SLOW_IF_DECOMPOSED) and not self._log.fakes.sizes.variables
        with torch_compat.without_decompositions() if is_kept else contextlib.nullcontext():
            return op(*args, **kwargs)


class _Functionalized(BaseException):
    """Carries the graph out of AOTAutograd, which would otherwise go on to run it."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module


def _drop_effect_tokens(graph: fx.Graph, input_count: int) -> None:
    """AOTAutograd keeps an op with an effect alive by threading a token through it. Here the output does that."""
    placeholders = graph.find_nodes(op="placeholder")
    tokens = placeholders[: len(placeholders) - input_count]
    output = graph.output_node()
    output.args = (output.args[0][len(tokens) :],)  # type: ignore[index]
    for node in reversed(graph.find_nodes(op="call_function", target=torch_compat.with_effects)):
        _, op, *args = node.args
        node.target, node.args = op, tuple(args)
        token_and_results = node.meta.get("val") or (None, None)
        is_single = len(token_and_results) == 2
        node.meta.update(has_effect=True, val=token_and_results[1] if is_single else tuple(token_and_results[1:]))
        for user in list(node.users):
            if user.args[1] == 0 or is_single:
                user.replace_all_uses_with(node)
                graph.erase_node(user)
            else:
                user.update_arg(1, user.args[1] - 1)
    for token in tokens:
        graph.erase_node(token)


def _results(subtrace: Subtrace) -> list[fx.Node]:
    return [*subtrace.stored, *subtrace.carried]


def _bernoulli(like: Tensor, p: float = 0.5, *, generator: None = None) -> Any:
    """Draw in the order of `like`'s memory, as eager's in-place op does. The functional op ignores it."""
    order = memory_order(like)
    if is_contiguous(like) or not is_contiguous(like.permute(order)):
        return NotImplemented
    return aten.bernoulli.p(like.permute(order), p).permute([order.index(dim) for dim in range(like.dim())])
