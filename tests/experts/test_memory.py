"""The predicted peak of a mixture of experts, against the allocator's on four real ranks."""

from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from megasel.config.reading import parse_config
from megasel.device.memory import MemoryMeter
from megasel.model.experts.rounds import MOST_QUOTA_ROUNDS, Rounds
from megasel.planning.job import make_planner, trace_model
from tests.experts.models import EP2, EP4, ETP1, EVERYTHING, collapse
from tests.ranks import words
from tests.steps import (
    PP2,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    ZERO2,
    ZERO3,
    Case,
    reader_for,
    with_trainers,
)

RANKS = 4
# No prediction counts a step's few scalars, such as the sum of its losses.
SCALAR_BYTES = 64
MODEL = TINY + EVERYTHING + "--hidden-size 64 --moe-ffn-hidden-size 128 --micro-batch-size 1 "
MOSTLY_WEIGHTS = MODEL + "--seq-length 8 "
# The two chosen experts are the first rank's.
MOSTLY_ACTIVATIONS = MODEL + EP4 + "--seq-length 256 --moe-router-topk 2 "


def planner_for(config):
    return make_planner(config, trace_model(config, config.tokenizer.vocab_size, "cpu"), "cpu")


def _peaks(trainer, _):
    """Return this rank's predicted peak, and the allocator's in one step."""
    meter = MemoryMeter(trainer.mesh.device)
    # oneDNN's scratch space depends on the CPU, and is not predicted.
    torch.backends.mkldnn.enabled = False
    with closing(meter), reader_for(trainer) as reader, meter.record() as memory:
        trainer.step(reader.read(0))
    prediction = planner_for(trainer.config).simulator.predict(trainer.recompute.plan)
    # The weights and Adam's two moments were allocated before the step.
    static = 3 * sum(weight.local.nbytes for weight in trainer.weights)
    return prediction.peak_bytes[trainer.mesh.pp.rank], static + memory.peak_bytes


def test_experts_are_counted_over_their_own_replicas():
    layouts = [
        EP4 + ZERO3 + "--bf16",
        EP2 + ZERO2,
        EP2 + ZERO3,
        TP2 + SP + ETP1 + SHARDED,
        EP2 + PP2 + "--bf16",
    ]
    results = with_trainers(RANKS, _peaks, [MOSTLY_WEIGHTS + layout for layout in layouts])
    for layout, by_rank in zip(layouts, results, strict=True):
        for predicted, measured in by_rank:
            assert predicted == pytest.approx(measured, rel=0.01), layout


def _peaks_and_overflow(trainer, case):
    """Also return the most rounds that any layer has needed beyond its quota."""
    lengths = []
    make_rounds = Rounds.of

    def counting(counts, rank, sizes):
        rounds = make_rounds(counts, rank, sizes)
        lengths.append(len(rounds.overflow))
        return rounds

    with patch.object(Rounds, "of", counting):
        return *_peaks(trainer, case), max(lengths)


def test_the_prediction_and_a_budget_hold_when_every_token_goes_to_one_rank():
    planner = planner_for(parse_config(words(MOSTLY_ACTIVATIONS), RANKS))
    plain_peak = max(planner.predict().peak_bytes)
    budget = int((planner.smallest_budget().bytes + plain_peak) / 2)
    within_budget = f"{MOSTLY_ACTIVATIONS} {SELECTIVE} --memory-budget {budget}"
    cases = [Case(flags, prepare=collapse) for flags in (MOSTLY_ACTIVATIONS, within_budget)]
    plain, budgeted = with_trainers(RANKS, _peaks_and_overflow, cases)

    for predicted, measured, overflow_rounds in (*plain, *budgeted):
        # The first rank gets four times its quota.
        assert overflow_rounds >= (RANKS - 1) * MOST_QUOTA_ROUNDS
        assert measured - SCALAR_BYTES <= predicted <= 1.01 * measured
    assert all(measured <= budget for _, measured, _ in budgeted)
    # Without the planner's recomputation, the budget would not have held.
    assert all(measured > budget for _, measured, _ in plain)
