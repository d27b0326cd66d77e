"""Tensor-parallel collectives run behind matmuls, and change no number by it."""

import weakref
from unittest.mock import patch

import pytest
import torch

from megasel.parallel.group import Group, StandInGroup
from megasel.parallel.tokens import TensorParallel
from megasel.torch_private import TorchDispatchMode
from tests.parallel.test_layouts import assert_same_run
from tests.steps import LLAMA, SP, TINY, TP2, identical, reader_for, take_steps, with_trainers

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
