"""Dividing a compiled forward graph into the ops that a plan can keep or replay.

Inductor fuses nothing across a matmul or attention, so those run as they are. Each other tensor
that must exist in memory, because such an op reads it or the graph returns it, is made by one
*stretch*: the nodes that lead to it from the nearest tensors that exist too. A stretch is compiled
by itself. A node that two stretches need is computed in both, as it is in Inductor's own kernels.
"""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from megasel.recompute.allocations import tensors_in
from megasel.recompute.capture.operators import describe
from megasel.torch_private import example_size, inductor_generates, is_higher_order, is_operator

MATMULS = re.compile("(^|_|add|b)mm$")
# These operators take a kernel as an argument. Any other that takes a function, such as
# `torch.cond`, may hide random numbers or collectives.
KERNEL_OPERATORS = ("flex_attention", "triton_kernel_wrapper_functional")
# A tensor is a statistic, such as a norm's variance, if it comes from one this many times as large.
STATISTIC_RATIO = 8


@dataclass
class Stretch:
    """Nodes that are compiled together, and recorded as one op."""

    # The node for whose sake the stretch exists.
    main: Node
    # The three lists are in the order of the graph.
    nodes: list[Node]
    inputs: list[Node]
    # The tensors of `main`, and the statistics that arise on the way to it.
    results: list[Node]

    @property
    def name(self) -> str:
        """The name in the report, which is that of the last operator."""
        return f"fused_{_name_of(self.main)}"

    @property
    def is_replayable(self) -> bool:
        return not is_higher_order(self.main.target) or _name_of(self.main) in KERNEL_OPERATORS

    def as_graph(self, whole: GraphModule) -> GraphModule:
        """Return a graph that takes the inputs and returns the results."""
        graph = Graph()
        copies = {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = node.meta["val"]
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.results))
        return GraphModule(whole, graph)


def can_divide(graph: Graph) -> bool:
    """Return whether the graph's sizes are known beforehand, and its side effects come last."""
    has_written = False
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.meta.get("unbacked_bindings") or _name_of(node) == "with_effects":
            return False
        if is_operator(node.target) and describe(node.target).writes:
            has_written = True
        elif has_written and _holds_tensors(node) and not _is_view(node):
            return False
    return True


def runs_as_it_is(node: Node) -> bool:
    """Return whether the node is an op of its own, which is not compiled."""
    if not is_operator(node.target) or _is_view(node) or _is_size(node):
        return False
    operator = describe(node.target)
    return bool(
        MATMULS.search(operator.name)
        or operator.writes
        or operator.communicates
        or torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
        or not inductor_generates(node.target)
    )


def find_stretches(graph: Graph) -> list[Stretch]:
    """Return a stretch for each tensor that must exist, and that no op of its own makes."""
    read_by_ops: set[Node] = set()
    for node in graph.nodes:
        if _stands_alone(node):
            # A kernel's own output buffers are allocated within its stretch.
            read_by_ops |= {each for each in _makers(node) if "empty" not in _name_of(each)}
            read_by_ops.add(node)
        elif runs_as_it_is(node) or _is_size(node):
            read_by_ops |= _makers(node)
    needed = read_by_ops | _makers(graph.output_node())
    mains = [node for node in graph.nodes if node in needed and _is_compiled(node)]

    statistics = [
        node
        for node in mains
        if node not in read_by_ops and _is_statistic(_stretch_to([node], mains))
    ]
    ends = [node for node in mains if node not in statistics]
    # Each group becomes one stretch. A statistic joins the first that computes a part of it anyway.
    groups = {node: [node] for node in ends}
    for statistic in statistics:
        own = _stretch_to([statistic], ends)
        hosts = (node for node in ends if _can_join(own, _stretch_to([node], ends)))
        groups.setdefault(next(hosts, statistic), []).append(statistic)
    return [_stretch_to(group, ends) for group in groups.values()]


def _stretch_to(targets: list[Node], ends: Container[Node]) -> Stretch:
    """Return the stretch that makes `targets`, and reads the `ends` of other stretches."""
    results = [result for target in targets for result in _tensors_of(target)]
    nodes: set[Node] = set()
    # Inductor must be told every symbol that occurs in a shape.
    inputs = set(filter(_is_size, targets[0].graph.find_nodes(op="placeholder")))
    pending = list(results)
    while pending:
        node = pending.pop()
        if node in nodes:
            continue
        maker = node.args[0] if _is_item(node) else node
        assert isinstance(maker, Node)
        is_made_elsewhere = runs_as_it_is(maker) or (maker in ends and maker not in targets)
        if node.op == "placeholder" or _is_size(node) or is_made_elsewhere:
            inputs.add(node)
        else:
            nodes.add(node)
            pending += node.all_input_nodes
    return Stretch(targets[0], sorted(nodes), sorted(inputs), sorted(results))


def _is_statistic(stretch: Stretch) -> bool:
    return STATISTIC_RATIO * _most_elements(stretch.results) <= _most_elements(stretch.inputs)


def _can_join(statistic: Stretch, host: Stretch) -> bool:
    """Return whether the two share some work, and the statistic reads nothing that comes later."""
    shares_work = any(map(_is_compiled, set(statistic.nodes).intersection(host.nodes)))
    return shares_work and all(node < host.main for node in statistic.inputs)


def _makers(reader: Node) -> set[Node]:
    """Return the nodes that make the memory which `reader` reads, looking through views."""
    makers = set()
    for node in reader.all_input_nodes:
        while _is_view(node) or _is_item(node):
            node = node.all_input_nodes[0]
        makers.add(node)
    return makers


def _tensors_of(node: Node) -> list[Node]:
    """Return the node itself, or those that take its tensors out of a tuple."""
    if isinstance(node.meta["val"], Tensor):
        return [node]
    return [user for user in node.users if _holds_tensors(user)]


def _most_elements(nodes: Iterable[Node]) -> int:
    tensors = tensors_in([node.meta["val"] for node in nodes])
    return max((example_size(tensor.numel()) or 0 for tensor in tensors), default=0)


# The kinds of nodes.


def _is_compiled(node: Node) -> bool:
    """Return whether the node computes tensors, and belongs in a stretch."""
    computes = node.op == "call_function" and not (_is_view(node) or _is_item(node))
    return computes and _holds_tensors(node) and not runs_as_it_is(node)


def _stands_alone(node: Node) -> bool:
    """Return whether the node is compiled, but is too costly to be a part of other stretches."""
    return is_higher_order(node.target) or _name_of(node) == "convolution"


def _is_view(node: Node) -> bool:
    """Return whether the node makes views, or takes one out of a list of views."""
    if node.target is getitem:
        return _is_view(node.all_input_nodes[0])
    return is_operator(node.target) and describe(node.target).is_view


def _is_item(node: Node) -> bool:
    """Return whether the node takes one result of an op that has several."""
    return node.target is getitem and not _is_view(node)


def _is_size(node: Node) -> bool:
    """Return whether the node is a number on the host, such as a dynamic length."""
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int)


def _holds_tensors(node: Node) -> bool:
    return next(tensors_in([node.meta.get("val")]), None) is not None


def _name_of(node: Node) -> str:
    target: Any = node.target
    return getattr(target, "__name__", "").partition(".")[0]
