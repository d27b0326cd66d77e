"""Tensor-parallel collectives run behind matmuls and recomputation, and change no number by it."""

import weakref
from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from megasel.device.memory import MemoryMeter
from megasel.parallel.group import Group, StandInGroup
from megasel.parallel.tokens import TensorParallel
from megasel.planning.job import make_planner, trace_model
from megasel.recompute.plan import LayerPlan
from megasel.recompute.store import FunctionRecipe
from megasel.torch_private import TorchDispatchMode
from tests.parallel.test_layouts import assert_same_run
from tests.steps import LLAMA, SP, TINY, TP2, Case, identical, reader_for, take_steps, with_trainers

# 1,032 tokens, so four pieces. They begin and end inside samples.
LONG = TINY + "--num-layers 2 --seq-length 344 --micro-batch-size 3 --global-batch-size 3 "
MATMULS = ("mm", "addmm", "addmm_")


@pytest.mark.parametrize(
    ("tokens", "ranks", "device", "pieces"),
    [
        (8192, 8, "cuda", 4),
        (2048, 8, "cuda", 2),
        (2047, 1, "cuda", 1),
        (4104, 4, "cuda", 2),
        (8192, 1, "cuda", 1),
        (1032, 2, "cpu", 4),
    ],
)
def test_pieces_are_large_and_share_out_every_token_once(tokens, ranks, device, pieces):
    parallels = [
        TensorParallel.for_tokens(tokens, StandInGroup(ranks, rank), True, device)
        for rank in range(ranks)
    ]
    assert parallels[0].pieces == pieces
    owned = [token for each in parallels for part in each.own_tokens(tokens) for token in part]
    assert sorted(owned) == list(range(tokens))


@pytest.mark.parametrize("model", ["", LLAMA], ids=["gpt", "llama"])
def test_pieces_give_one_ranks_run_under_every_plan(model):
    flags = LONG + model + "--fp64 "
    (alone,) = take_steps(1, [flags])
    full = "--recompute-granularity uniform"
    plain, sharded, replayed = take_steps(2, [flags + TP2 + more for more in ("", SP, SP + full)])
    assert_same_run(plain, alone, TP2)
    assert_same_run(sharded, alone, SP)
    assert identical(replayed, sharded)


class Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in MATMULS
        return func(*args, **(kwargs or {}))


def exposed_share(trainer, _case):
    """Of the bytes of the collectives on activations, those with no matmul before their wait."""
    sizes = {True: 0, False: 0}

    def start(group, collective, result, *tensors, original=Group._start):
        finish, started = original(group, collective, result, *tensors), matmuls.count
        size = max(t.numel() for t in tensors) * (result.shape[1:] == (32,))

        def wait():
            sizes[matmuls.count == started] += size
            return finish()

        return wait

    with reader_for(trainer) as reader:
        batch = reader.read(0)
    with patch.object(Group, "_start", start), Matmuls() as matmuls:
        trainer.step(batch)
    return sizes[True] / sum(sizes.values())


def test_most_of_every_collective_is_behind_a_matmul():
    flags = LONG + TP2 + SP + "--num-layers 8 "
    pieces, whole = with_trainers(2, exposed_share, [flags, flags + "--seq-length 64"])
    # Of a layer's ten, six have a first or last piece with nothing to hide behind. The four of the
    # embedding and the loss run alone.
    assert pieces == (pytest.approx((8 * 6 / 4 + 4) / 84),) * 2
    assert whole == (pytest.approx((8 * 6 + 4) / 84),) * 2


def replays_and_peaks(trainer, _case):
    """Each replay with the collectives in flight at its start; the peak, measured and predicted."""
    running, replays = set(), []

    def start(group, collective, result, *tensors, original=Group._start):
        running.add(finish := original(group, collective, result, *tensors))
        return lambda: running.remove(finish) or finish()

    def run(recipe, original=FunctionRecipe.run):
        replays.append((recipe.where.split()[-1], len(running)))
        return original(recipe)

    with closing(MemoryMeter(trainer.mesh.device)) as meter, reader_for(trainer) as reader:
        watching = patch.object(Group, "_start", start), patch.object(FunctionRecipe, "run", run)
        with watching[0], watching[1], meter.record() as memory:
            trainer.step(reader.read(0))
    planner = make_planner(trainer.config, trace_model(trainer.config, 101, "cpu"), "cpu")
    (predicted,) = planner.predict(trainer.recompute.plan).peak_bytes
    static = 3 * sum(weight.local.nbytes for weight in trainer.weights)
    return replays, static + memory.peak_bytes, predicted


def test_replays_run_behind_the_collectives_of_backward():
    plan = [LayerPlan.of(["attn.norm", "attn.core", "mlp.norm", "mlp.fc1", "mlp.act"])]
    flags = LONG + TP2 + "--num-layers 1 --seq-length 32 --micro-batch-size 32 "
    flags += "--global-batch-size 32 --ffn-hidden-size 512 "
    cases = [Case(flags + more, plan) for more in (SP, "", "--swiglu" + SP)]
    cases[1].layers = [LayerPlan.of(["attn.norm", "mlp.norm", "mlp.act"])]
    sharded, plain, gated = with_trainers(2, replays_and_peaks, cases)
    # The gradient's four pieces are being gathered. The gather for QKV needs the norm's result.
    behind_gathers = [(op, 4) for op in ("mlp.norm", "mlp.fc1", "mlp.act", "attn.core")]
    for replays, _, _ in (*sharded, *gated):
        assert replays == [*behind_gathers, ("attn.norm", 0)]
    # Without sequence parallelism, only the column-parallel layers have a collective in backward.
    for replays, _, _ in plain:
        assert replays == [("mlp.act", 0), ("mlp.norm", 1), ("attn.norm", 1)]
    for _, peak, predicted in (*sharded, *plain, *gated):
        assert peak == pytest.approx(predicted, rel=0.002)


def buffers_left_by_collectives(trainer, _case):
    group, left = trainer.mesh.tp, 0
    for _ in range(50):
        whole, shard = torch.ones(8, 4), torch.ones(4, 4)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (whole, shard)]
        group.reduce_scatter(whole, shard)()
        total = group.all_gather(shard)().sum().item()
        del whole, shard
        left += sum(storage() is not None for storage in storages)
    return total, left


def test_gloo_has_let_go_of_a_collectives_inputs_when_it_is_over():
    assert with_trainers(2, buffers_left_by_collectives, [TINY + TP2]) == [((64, 0),) * 2]
