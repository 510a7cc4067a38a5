"""Works out, for each value, whether it is split along the batch, a term of a sum, or whole."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ir import OPAQUE, PARTIAL, Layout, Split
from fxplace.core.sizes import Dim, shape_of
from fxplace.passes.support import split_rules
from fxplace.passes.support.batch_layout import BatchLayout
from fxplace.passes.support.linearity import is_linear
from fxplace.passes.support.split_blocks import follow_blocks
from fxplace.passes.support.split_rules import tensor_arguments
from fxplace.passes.support.split_sorted import follow_sort, has_indices, order_of

_JOIN_OF_ACTIVATION = 100
"""Joining something that depends on the weights stalls the pipeline. Joining an input is nearly free."""


class Choice(NamedTuple):
    """How a node runs on a micro-batch: the layout it needs of each tensor argument, and those of its results."""

    inputs: list[Layout]
    outputs: list[Layout]
    renumbers_rows: bool = False
    moves_blocks: bool = False


def choices_for(
    node: fx.Node, split: Split, position: int | None, length: Dim, shape: Callable[[fx.Node], Sequence[Dim]]
) -> Iterator[Choice]:
    """The ways to run `node` with `split` on the argument at `position`, or with None on its result.

    `length` is the size of what is divided: the batch, or the tokens.
    """
    rule = split_rules.rule_for(node)
    if rule is split_rules.reshape:
        source, target = (node, ir.operand(node)) if position is None else (ir.operand(node), node)
        other = split_rules.follow_reshape(shape(source), shape(target), split, length)
        # Sorted rows have no structure that a view could take apart.
        if other and (
            not split.order or (other.outer, shape(target)[other.dim]) == (split.outer, shape(source)[split.dim])
        ):
            other = other._replace(order=split.order)
            yield Choice([other], [split]) if position is None else Choice([split], [other])
    elif rule is not None:
        for option in rule(node):
            is_given = (option.outputs[0] if position is None else option.inputs[position]) == split.dim
            if is_given and not (split.order and option.renumbers_rows):
                inputs, outputs = (
                    [split._replace(dim=dim) if isinstance(dim, int) else dim for dim in dims]
                    for dims in (option.inputs, option.outputs)
                )
                yield Choice(inputs, outputs, option.renumbers_rows)


class Labels:
    def __init__(
        self,
        graph: fx.Graph,
        seeds: Mapping[fx.Node, Split],
        batch: Dim,
        heavy: set[fx.Node],
        ends: BatchLayout,
        kept_whole: set[fx.Node],
    ) -> None:
        """`seeds` are whole values that their readers should cut. `heavy` ones depend on the weights."""
        self.choices: dict[fx.Node, Choice] = {}
        self.layouts: dict[fx.Node, Any] = {}
        self._nodes = list(ir.values(graph))
        self._seeds = seeds
        self._batch = batch
        self._heavy = heavy
        self._ends = ends
        self._kept_whole = kept_whole
        while True:
            self._push()
            if not (stranded := self._stranded_opaque_values()):
                self._sum_before_views()
                self._pull()
                if not (stranded := self._stranded_sorts()):
                    break
            self._kept_whole |= stranded

    def wanted(self, user: fx.Node) -> list[tuple[fx.Node, Layout]]:
        arguments = tensor_arguments(user)
        choice = self.choices.get(user)
        return list(zip(arguments, choice.inputs if choice else [None] * len(arguments), strict=True))

    def _offered(self, value: fx.Node) -> Layout:
        return self.layouts.get(value) or self._seeds.get(value)

    def _choose(self, node: fx.Node, choice: Choice) -> None:
        self.choices[node] = choice
        is_tuple = isinstance(node.meta["val"], tuple | list)
        self.layouts[node] = tuple(choice.outputs) if is_tuple else choice.outputs[0]

    def _push(self) -> None:
        """Carry the batch forward from the inputs."""
        self.choices, self.layouts = {}, dict(self._ends.inputs)
        for node in self._nodes:
            if node in self._ends.stores:
                split = self._ends.stores[node] or self._offered(ir.operand(node))
                if isinstance(split, Split) and not split.order:
                    self._choose(node, Choice([split], [split]))
            elif node.target is operator.getitem:
                if (parent := ir.operand(node)) in self.layouts:
                    self.layouts[node] = self.layouts[parent][node.args[1]]
            elif node.op == "call_function" and node not in self._kept_whole:
                sorting = follow_sort(node, self._offered, self._batch)
                choice = Choice(*sorting) if sorting else self._carry_terms(node) or self._best_choice(node)
                if choice is not None:
                    self._choose(node, choice)

    def _best_choice(self, node: fx.Node) -> Choice | None:
        arguments = tensor_arguments(node)
        offered = [self._offered(value) for value in arguments]

        def conflicts(choice: Choice) -> int:
            return sum(
                _JOIN_OF_ACTIVATION if value in self._heavy else 1
                for value, has, needs in zip(arguments, offered, choice.inputs, strict=True)
                if has != needs and (isinstance(has, Split) or OPAQUE in (has, needs))
            )

        splits = [(position, split) for position, split in enumerate(offered) if isinstance(split, Split)]
        choices = [choice for position, split in splits for choice in self._choices(node, split, position)]
        # An opaque value, such as attention's seed, suits only the very micro-batch that made it.
        usable = [choice for choice in choices if OPAQUE not in choice.inputs or not conflicts(choice)]
        return min(usable, key=conflicts, default=None)

    def _choices(self, node: fx.Node, split: Split, position: int | None) -> Iterator[Choice]:
        if has_indices(split):
            return
        if position is not None and not split.order and (blocks := follow_blocks(node, split, position)):
            yield Choice([*blocks[0]], [*blocks[1]], moves_blocks=True)
        else:
            yield from choices_for(node, split, position, self._batch, lambda each: shape_of(each.meta["val"]))

    def _carry_terms(self, node: fx.Node) -> Choice | None:
        """Add a layer's terms within the micro-batch, so that a weight used many times has one running sum."""
        arguments = tensor_arguments(node)
        if any(map(self._is_ragged_term, arguments)):  # The terms differ in size, so they cannot be added up yet.
            offered = list(map(self._offered, arguments))
            if set(offered) <= {PARTIAL, None} and is_linear(node, [each is PARTIAL for each in offered]):
                return Choice(offered, [PARTIAL])
        if not arguments or any(self.layouts.get(value) is not PARTIAL for value in arguments):
            return None
        is_sum = node.target is torch.ops.aten.add.Tensor and len(arguments) == 2
        if is_sum and len({(ir.base_of(value).meta["layer"], value.meta["phase"]) for value in arguments}) == 1:
            return Choice([PARTIAL, PARTIAL], [PARTIAL])
        is_rearranging = split_rules.rule_for(node) in (split_rules.reshape, split_rules.permute)
        return Choice([PARTIAL], [PARTIAL]) if is_rearranging else None

    def _is_ragged_term(self, value: fx.Node) -> bool:
        return self.layouts.get(value) is PARTIAL and bool(
            self._ends.ragged and self._ends.ragged & ir.symbols_of(value)
        )

    def _sum_before_views(self) -> None:
        for node in reversed(self._nodes):
            is_carried = node in self.choices and self.choices[node][:2] == ([PARTIAL], [PARTIAL])
            if not is_carried or self._is_ragged_term(ir.operand(node)):
                continue
            if not any(user in self.choices and PARTIAL in self.choices[user].inputs for user in node.users):
                del self.choices[node], self.layouts[node]

    def _stranded_opaque_values(self) -> set[fx.Node]:
        """The producers of opaque values that some reader cannot take a micro-batch at a time."""
        return {
            ir.operand(value)
            for value, layout in self.layouts.items()
            if layout is OPAQUE
            for user in value.users
            if (value, OPAQUE) not in self.wanted(user)
        }

    def _stranded_sorts(self) -> set[fx.Node]:
        """The sorts whose rows some reader would need joined, or cut from a whole value."""
        names = {
            order.sort
            for user in self._nodes
            if user.target is not operator.getitem
            for value, wanted in self.wanted(user)
            if (has := self.layouts.get(value)) != wanted
            for order in (order_of(has), order_of(wanted))
            if order
        }
        return {node for node in self._nodes if node.name in names}

    def _pull(self) -> None:
        """Make a micro-batch at a time what would only be cut: constants, expansions and what follows from them."""
        demands: dict[fx.Node, set[Layout]] = {}
        for node in reversed(self._nodes):
            demand = demands.get(node, set())
            split = next(iter(demand)) if len(demand) == 1 else None
            if isinstance(split, Split) and node not in self.layouts and isinstance(node.meta["val"], torch.Tensor):
                is_join = any(isinstance(self.layouts.get(value), Split) for value in node.all_input_nodes)
                choices = (choice for choice in self._choices(node, split, None) if OPAQUE not in choice.inputs)
                if not is_join and node not in self._kept_whole and (choice := next(choices, None)):
                    self._choose(node, choice)
            if node.target is not operator.getitem or node not in self.layouts:
                for value, layout in self.wanted(node):
                    demands.setdefault(value, set()).add(layout)
