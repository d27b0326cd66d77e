"""What becomes of each op's result under a plan, as the tables and the picture tell it."""

from enum import Enum

from megasel.recompute.graph import Graph, internals_of, output_of


class Decision(Enum):
    KEPT = "kept"
    RECOMPUTED = "recomputed"
    NOT_NEEDED = "not needed by backward"


def is_read_by_backward(graph: Graph, op: int) -> bool:
    return not graph.saved.isdisjoint((internals_of(op), output_of(op)))


def decisions(graph: Graph, replayed: frozenset[str]) -> list[Decision]:
    """By op, in a layer where the ops `replayed` run again."""
    # The last op's output is the next layer's input.
    needed = {output_of(len(graph.ops) - 1)}.union(
        *(op.inputs for op in graph.ops if op.name in replayed)
    )

    def decide(index: int) -> Decision:
        if graph.ops[index].name in replayed:
            return Decision.RECOMPUTED
        is_kept = is_read_by_backward(graph, index) or output_of(index) in needed
        return Decision.KEPT if is_kept else Decision.NOT_NEEDED

    return list(map(decide, range(len(graph.ops))))
