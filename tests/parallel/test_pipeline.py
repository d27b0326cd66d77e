"""The running pipeline does what the planner reads from `stage_orders`."""

import pytest
import torch

from megasel.parallel.schedule import even_split, stage_orders
from tests.steps import INTERLEAVED, PP2, PP3, TINY, reader_for, with_trainers


def observed_order(trainer, _case):
    order = []

    def watch(index):
        def note(_chunk, inputs, output):
            microbatch = inputs[1].samples[0]
            order.append(("F", index, microbatch))
            output.register_hook(lambda _: order.append(("B", index, microbatch)))

        return note

    for index, chunk in trainer.chunks.items():
        chunk.register_forward_hook(watch(index))
    with reader_for(trainer) as reader:
        trainer.step(reader.read(0))
    return order


@pytest.mark.parametrize(
    ("stages", "chunks", "layout", "counts"),
    [(2, 1, PP2, [1, 5]), (3, 1, PP3, [2, 3, 7]), (2, 2, INTERLEAVED, [1, 3, 6])],
)
def test_passes_run_in_the_planned_order(stages, chunks, layout, counts):
    flags = f"{TINY} {layout} --seq-length 8 --micro-batch-size 1"
    cases = [f"{flags} --global-batch-size {count}" for count in counts]
    for count, orders in zip(counts, with_trainers(stages, observed_order, cases), strict=True):
        planned = stage_orders(stages, chunks, count)
        assert list(orders) == [[tuple(a) for a in own if a.kind in "FB"] for own in planned]


@pytest.mark.parametrize(
    ("layers", "split"),
    [(8, (2, 2, 2, 2)), (9, (2, 2, 3, 2)), (10, (2, 3, 3, 2)), (11, (3, 3, 3, 2))],
)
def test_spare_layers_keep_away_from_the_vocabulary(layers, split):
    assert even_split(layers, 4) == split


def strided_sum(trainer, _case):
    with pytest.raises(ValueError, match="strided"):
        trainer.mesh.pp.all_reduce(torch.ones(2, 3).t())
    return trainer.mesh.pp.all_reduce(torch.ones(2))().tolist()


def test_a_strided_tensor_is_never_reduced():
    assert with_trainers(2, strided_sum, [TINY + PP2]) == [([2, 2], [2, 2])]


def links_of_this_stage(trainer, _case):
    mesh = trainer.mesh
    own, stages = mesh.pp.rank, mesh.pp.size
    transfers = [(own, True), (own, False), ((own - 1) % stages, True), ((own + 1) % stages, False)]
    return len({id(mesh.link(*transfer).handle) for transfer in transfers})


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_no_interleaved_transfer_queues_behind_another_kind(stages):
    flags = (
        f"{TINY} {INTERLEAVED} --pipeline-model-parallel-size {stages} --num-layers {2 * stages}"
    )
    assert with_trainers(stages, links_of_this_stage, [flags]) == [(4,) * stages]
