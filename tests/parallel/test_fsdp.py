"""FSDP2's list of moves is valid under every ZeRO stage, and is what a replica really does."""

import math
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from megasel.parallel.fsdp import MIN_BUCKET_ELEMENTS, Buckets, MoveKind, ZeroPolicy
from tests.steps import (
    SHARDED,
    TINY,
    ZERO2,
    ZERO3,
    Case,
    identical,
    reader_for,
    take_steps,
    with_trainers,
)

# The layers are wide enough for a bucket each.
MODEL = TINY + "--num-layers 2 --hidden-size 64 --seq-length 8 "
UNTIED = " --untie-embeddings-and-output-weights "
FLAGS_BY_ZERO_STAGE = ["", SHARDED, ZERO2, ZERO3]


@st.composite
def any_buckets(draw):
    layers_per_bucket = draw(st.integers(1, 4))
    layer_elements = math.ceil(MIN_BUCKET_ELEMENTS / layers_per_bucket)
    has_embedding = draw(st.booleans())
    has_head = draw(st.booleans())
    fewest_layers = 0 if has_embedding or has_head else 1
    return Buckets(
        layer_elements=(layer_elements,) * draw(st.integers(fewest_layers, 9)),
        has_embedding=has_embedding,
        has_head=has_head,
        shares_table=has_embedding and has_head and draw(st.booleans()),
        policy=ZeroPolicy.for_stage(draw(st.integers(0, 3)), draw(st.integers(1, 4))),
    )


class PretendFsdp:
    """Follows moves, and fails on one that cannot be made."""

    def __init__(self):
        self.arriving = set()
        self.held = set()
        self.reduced = []

    def make(self, moves):
        for kind, bucket in moves:
            if kind is MoveKind.START_GATHER:
                assert bucket not in self.held | self.arriving
                self.arriving.add(bucket)
            elif kind is MoveKind.FINISH_GATHER:
                self.arriving.remove(bucket)
                self.held.add(bucket)
            elif kind is MoveKind.FREE:
                self.held.remove(bucket)
            else:
                self.reduced.append(bucket)
            assert len(self.arriving) <= 1

    @property
    def parts_at_hand(self):
        return {part for bucket in self.held for part in bucket.parts}


@pytest.mark.quick
@settings(derandomize=True, deadline=None, max_examples=300)
@given(any_buckets())
def test_each_part_finds_its_weights_and_each_gradient_is_reduced_once_complete(buckets):
    policy = buckets.policy
    first_layer = int(buckets.has_embedding)
    layers = range(first_layer, first_layer + len(buckets.layer_elements))
    parts = range(layers.stop + buckets.has_head)
    assert sorted(part for bucket in buckets.all for part in bucket.parts) == list(parts)

    fsdp = PretendFsdp()
    for is_last in (False, True):
        forward = buckets.forward_moves(has_weights=is_last and not policy.shards_weights)
        for part in parts:
            fsdp.make(forward[part])
            assert part in fsdp.parts_at_hand
        fsdp.make(forward[-1])

        fsdp.reduced.clear()
        backward = buckets.backward_moves(ends_iteration=is_last)
        for part in reversed(parts):
            fsdp.make(backward[part + 1])
            assert all(min(bucket.parts) > part for bucket in fsdp.reduced)
            if part in layers:
                first_in_replay = part - (part - first_layer) % policy.layers_per_replay
                assert fsdp.parts_at_hand >= set(range(first_in_replay, part + 1))
            elif buckets.has_head and part == parts[-1]:
                assert part in fsdp.parts_at_hand
        fsdp.make(backward[0])

        reduces = is_last or policy.shards_gradients
        assert Counter(fsdp.reduced) == Counter(buckets.all if reduces else [])
        if is_last or policy.shards_weights:
            assert not fsdp.held | fsdp.arriving


def collectives_of_second_iteration(trainer, _case):
    """Return FSDP2's gathers and reductions in order, such as `+0 -0` for those of layer 0.

    An `E` stands for the embedding's own bucket, and an `R` for the chunk's root.
    """
    calls = []

    def name_of(group):
        first = group.modules[0]
        chunk = trainer.chunks[0]
        layers = {layer: name for name, layer in chunk.layers.items()}
        return layers.get(first, "R" if first is chunk else "E")

    def note(method, sign, does_anything):
        original = getattr(FSDPParamGroup, method)

        def noting(group, *args, **options):
            if does_anything(group):
                calls.append(sign + name_of(group))
            return original(group, *args, **options)

        return patch.object(FSDPParamGroup, method, noting)

    def will_gather(group):
        return group.is_sharded and group._all_gather_result is None

    with reader_for(trainer) as reader, ExitStack() as stack:
        trainer.step(reader.read(0))
        stack.enter_context(note("unshard", "+", will_gather))
        stack.enter_context(note("post_backward", "-", lambda _: True))
        trainer.step(reader.read(0))
    return " ".join(calls)


def test_each_zero_stage_gathers_and_reduces_in_its_order():
    """Each of the two ranks has two microbatches."""
    cases = [MODEL + UNTIED + flags for flags in FLAGS_BY_ZERO_STAGE]
    observed = with_trainers(2, collectives_of_second_iteration, cases)
    zero_3_microbatch = "+E +0 +1 +R +1 -R +0 -1 -0 -E"
    expected = [
        "+R +0 +1 -1 -0 -R",
        "+R +0 +1 -1 -0 -R",
        "+E +0 +1 +R -R -1 -0 -E -R -1 -0 -E",
        f"{zero_3_microbatch} {zero_3_microbatch}",
    ]
    assert observed == [(order, order) for order in expected]


@pytest.mark.quick
@pytest.mark.parametrize(("precision", "tolerance"), [("--fp64", 1e-12), ("", 1e-5)])
def test_every_zero_stage_gives_one_ranks_gradients_and_losses(precision, tolerance):
    """In fp32 the collective averages, while in fp64 it only sums and FSDP2 divides."""
    flags = f"{MODEL} {precision} "
    (alone,) = take_steps(1, [flags])
    for steps in take_steps(2, [flags + stage for stage in FLAGS_BY_ZERO_STAGE]):
        torch.testing.assert_close(steps.gradients, alone.gradients, rtol=0, atol=tolerance)
        assert steps.losses == pytest.approx(alone.losses, rel=tolerance)


def reduce_afterwards(trainer):
    """Reduce the gradients after the last backward pass, as a REDUCE action does."""
    stage = trainer._stage
    (replica,) = stage._chunks.values()
    forward = replica.forward
    train = stage.train

    def train_then_reduce(microbatches):
        loss = train(microbatches)
        replica.reduce()
        return loss

    replica.forward = lambda hidden, batch, _: forward(hidden, batch, ends_iteration=False)
    stage.train = train_then_reduce


def test_reducing_afterwards_gives_the_same_bits():
    layouts = [f"{TINY} --seq-length 8 {flags}" for flags in ("", SHARDED + "--bf16")]
    cases = [Case(flags, prepare=how) for flags in layouts for how in (None, reduce_afterwards)]
    results = take_steps(2, cases)
    assert identical(*results[:2])
    assert identical(*results[2:])
    assert not identical(*results[1:3])
