"""Tracing the model's parts. A trace's shortcuts are checked against running every call."""

from contextlib import nullcontext

import pytest
import torch

from megasel.config.reading import parse_config
from megasel.planning import job
from megasel.recompute.allocations import Allocations
from megasel.recompute.candidates import lean_candidates
from megasel.recompute.graph import PartKind
from megasel.recompute.tape.meta_cache import MetaCache
from tests.ranks import words
from tests.steps import TINY


def summary(graphs):
    return [
        (
            [(op.output_bytes, op.internal_bytes, op.running_bytes) for op in graph.ops],
            graph.backward,
            [(op.work.flops, op.work.moved) for op in graph.ops],
            (graph.backward_work.flops, graph.backward_work.collectives),
        )
        for graph in graphs.distinct.values()
    ]


@pytest.mark.parametrize(
    ("device", "flags"),
    [("cpu", "--seq-length 600"), ("cuda", "--bf16 --seq-length 512 --sequence-parallel")],
)
def test_the_shortcuts_give_the_whole_traces_sizes_and_work(monkeypatch, device, flags):
    config = parse_config(words(f"{TINY} {flags} --tensor-model-parallel-size 2"), 2)
    quick = summary(job.trace_model(config, 101, device))
    monkeypatch.setattr(job, "MetaCache", nullcontext)
    monkeypatch.setattr(Allocations, "sample_rounds", lambda _, rounds: iter(rounds))
    assert quick == summary(job.trace_model(config, 101, device))


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 8, 35, 256, 16384])
def test_a_sampled_loop_visits_its_ends_and_counts_every_round(count):
    visited = []
    with Allocations([]) as allocations:
        for at in allocations.sample_rounds(range(count)):
            visited.append(at)
            torch.ones(at, dtype=torch.uint8, device="meta")
    assert allocations.work.moved == sum(range(count))
    assert {*range(count)[:1], *range(count)[-2:]} <= set(visited)
    assert len(visited) < 15


@pytest.mark.quick
def test_the_cache_keeps_aliases_types_and_resizing():
    with MetaCache():
        for _ in range(2):
            x, out = torch.empty(2, 3, dtype=torch.int32, device="meta"), torch.empty(0).to("meta")
            assert x.add_(1) is x
            assert ((x * 2).dtype, (x * 2.0).dtype) == (torch.int32, torch.float32)
            assert torch.ops.aten._unsafe_view(x, [6]).untyped_storage() is x.untyped_storage()
            assert torch.mul(x, 2.0, out=out).shape == (2, 3)
            assert (torch.ones(2) + 1).tolist() == [2, 2]


@pytest.mark.quick
def test_alike_layers_share_one_graph_and_only_layers_may_be_recomputed():
    graphs = job.trace_model(parse_config(words(TINY)), 101, "cpu")
    kinds = {name: graph.kind for name, graph in graphs.distinct.items()}
    assert kinds == {"embedding": PartKind.EMBEDDING, 0: PartKind.LAYER, "head": PartKind.HEAD}
    for graph in graphs.distinct.values():
        recomputes = any(candidate.replayed for candidate in lean_candidates(graph))
        assert recomputes == (graph.kind is PartKind.LAYER)
