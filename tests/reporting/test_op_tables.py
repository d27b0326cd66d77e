"""What the tables of ops say of each op, for made-up graphs."""

from types import SimpleNamespace

import pytest

from megasel.recompute.graph import INTERNALS, NO_PRODUCER, Graph, Op, Value
from megasel.reporting.tables import Decision, decisions, op_tables

pytestmark = pytest.mark.quick

INPUT = Value(NO_PRODUCER, 0, bytes=8)
FIRST_OF_PAIR = Value(0, 0, bytes=8)
SECOND_OF_PAIR = Value(0, 1, bytes=8)
GATE = Value(1, 0, bytes=8)
OUTPUT = Value(2, 0, bytes=8)


def layer_that_saves(*saved):
    """Return a layer whose first op has two outputs. The op `gate` reads only the second."""
    ops = (
        Op("pair", (INPUT,), (FIRST_OF_PAIR, SECOND_OF_PAIR), Value(0, INTERNALS)),
        Op("gate", (SECOND_OF_PAIR,), (GATE,), Value(1, INTERNALS)),
        Op("sum", (FIRST_OF_PAIR, GATE), (OUTPUT,), Value(2, INTERNALS)),
    )
    return Graph(INPUT, ops, frozenset(saved), backward=())


def tables_without_recomputation(*graphs):
    plain = SimpleNamespace(replayed=frozenset())
    prediction = SimpleNamespace(
        graphs=SimpleNamespace(layers=graphs), layers=[plain] * len(graphs)
    )
    return op_tables(prediction)


def test_an_op_is_kept_if_backward_reads_only_its_second_output():
    graph = layer_that_saves(SECOND_OF_PAIR)
    assert decisions(graph, frozenset()) == [Decision.KEPT, Decision.NOT_NEEDED, Decision.KEPT]
    lines = tables_without_recomputation(graph).splitlines()
    (row,) = [line for line in lines if line.startswith("  pair")]
    assert row.endswith("  save")


def test_an_op_is_kept_if_a_recomputed_op_reads_only_its_second_output():
    graph = layer_that_saves(GATE)
    assert decisions(graph, frozenset())[0] is Decision.NOT_NEEDED
    assert decisions(graph, frozenset({"gate"}))[:2] == [Decision.KEPT, Decision.RECOMPUTED]


def test_each_kind_of_layer_has_a_table_that_names_its_layers():
    common = layer_that_saves(GATE)
    text = tables_without_recomputation(common, layer_that_saves(), common)
    assert "Ops of one layer (layers 0,2)" in text
    assert "Ops of one layer (layer 1)" in text
