"""ZeRO 2 and 3 give the run of one rank, and recomputation costs them no collective."""

import json
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from megasel.config.reading import parse_config
from megasel.device.memory import MemoryMeter
from megasel.errors import UserError
from megasel.parallel import fsdp
from megasel.parallel.fsdp import _GlooAllGather
from megasel.parallel.group import reduce_scatter
from megasel.planning.job import make_planner, trace_model
from tests.parallel.test_layouts import assert_same_run
from tests.ranks import words
from tests.steps import (
    CP2,
    CP4,
    INTERLEAVED,
    LLAMA,
    PIECES,
    PP2,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    ZERO2,
    ZERO3,
    identical,
    reader_for,
    take_steps,
    with_trainers,
)

# Wide enough for a bucket to each layer.
GPT = TINY + "--hidden-size 64 --seq-length 16 "
MODEL = GPT + LLAMA + "--ffn-hidden-size 128 "
FULL = " --recompute-granularity full "
TRIPLES = " --recompute-granularity uniform --recompute-num-layers 3 "


def test_zero_agrees_with_one_rank_in_float64():
    cases = [
        (GPT, ZERO2 + CP2),
        (GPT, ZERO3 + CP4 + PIECES + FULL),
        (GPT, ZERO3 + INTERLEAVED),
        (MODEL, ZERO3 + TP2 + SP + SELECTIVE),
        (MODEL, ZERO2 + PP2 + "--pipeline-model-parallel-layout E|t*4L"),
    ]
    alone = dict(zip((GPT, MODEL), take_steps(1, [GPT + "--fp64", MODEL + "--fp64"]), strict=True))
    results = take_steps(4, [f"{model} --fp64 {layout}" for model, layout in cases])
    for (model, layout), steps in zip(cases, results, strict=True):
        assert_same_run(steps, alone[model], layout)


def test_no_plan_changes_a_bit_and_neither_does_the_stage():
    plans = [ZERO3, ZERO3 + FULL, ZERO3 + TRIPLES + "--recompute-verify", ZERO2 + SELECTIVE]
    cases = [f"{GPT} --bf16 {flags}" for flags in (*plans, ZERO3 + "--grad-reduce-in-bf16")]
    plain, *planned, control = take_steps(2, cases)
    assert all(identical(steps, plain) for steps in planned)
    assert not identical(control, plain)


def _count_collectives(trainer, _):
    """After an evaluation, which must leave no weights behind to go stale."""
    gather = patch.object(_GlooAllGather, "__call__", wraps=_GlooAllGather().__call__)
    scatter = patch.object(fsdp, "_scatter", wraps=fsdp._scatter)
    with reader_for(trainer) as reader:
        trainer.evaluate([reader.read(0)])
        with gather as gathers, scatter as scatters:
            trainer.step(reader.read(0))
    return gathers.call_count, scatters.call_count


def test_recomputation_reuses_the_weights_that_backward_has_gathered():
    cases = [MODEL + flags for flags in (ZERO2 + FULL, ZERO3, ZERO3 + FULL, ZERO3 + TRIPLES)]
    second, *third = (counts for counts, _ in with_trainers(2, _count_collectives, cases))
    microbatches, layers, ends = 2, 4, 2
    assert second == (layers + ends, microbatches * (layers + ends))
    assert third == [(microbatches * (2 * layers + ends), microbatches * (layers + ends))] * 3


def _peaks(trainer, _):
    meter = MemoryMeter(trainer.mesh.device)
    with closing(meter), reader_for(trainer) as reader, meter.record() as memory:
        trainer.step(reader.read(0))
    planner = make_planner(trainer.config, trace_model(trainer.config, 101, "cpu"), "cpu")
    static = 3 * sum(weight.local.nbytes for weight in trainer.weights)
    return planner.predict(trainer.recompute.plan).peak_bytes[0], static + memory.peak_bytes


def test_each_stage_lowers_the_peak_as_predicted_where_weights_fill_the_memory():
    """Three ranks divide no weight's rows, so FSDP2 pads them."""
    flags = MODEL + "--num-layers 6 --seq-length 8 --global-batch-size 12 --bf16 "
    cases = [flags + how for how in (SHARDED, ZERO2, ZERO3 + TRIPLES, ZERO3)]
    predicted, measured = zip(*(ranks[0] for ranks in with_trainers(3, _peaks, cases)), strict=True)
    assert predicted == pytest.approx(measured, rel=0.003)
    assert list(measured) == sorted(set(measured), reverse=True)


def _scatter_both_ways(trainer, _):
    """The result and the peak of megasel's scatter, and then of gloo's own."""
    results, group = [], dist.group.WORLD
    for scatter in (fsdp._scatter, reduce_scatter):
        whole, shard = torch.arange(3000.0) * (group.rank() + 1), torch.empty(1000)
        with closing(MemoryMeter(trainer.mesh.device)) as meter, meter.record() as memory:
            scatter(shard, whole, group=group, op=dist.ReduceOp.AVG)
        results.append((shard.tolist(), memory.peak_bytes))
    return results


def test_gradients_are_scattered_without_gloos_copy():
    """gloo frees it at no certain time, so a run would now and then exceed its budget."""
    (ranks,) = with_trainers(3, _scatter_both_ways, [MODEL + "--global-batch-size 12"])
    for rank, ((own, own_peak), (_, gloos_peak)) in enumerate(ranks):
        assert own == [2.0 * n for n in range(1000 * rank, 1000 * (rank + 1))]
        assert own_peak < 1000 < gloos_peak


def test_a_plan_file_may_not_reach_into_a_layer_whose_weights_are_sharded(tmp_path):
    layers = [{"layers": 1, "recompute": ["mlp.residual"]}]
    plan = tmp_path / "plan.json"
    plan.write_text(
        json.dumps({"format": "megasel-recompute-plan", "version": 1, "layers": layers})
    )
    config = parse_config(words(f"{GPT} {ZERO3} --recompute-plan {plan}"), 2)
    with pytest.raises(UserError, match=r"layer 1 are not at hand .* take mlp\.residual off"):
        make_planner(config, trace_model(config, 101, "cpu"), "cpu").plan()
