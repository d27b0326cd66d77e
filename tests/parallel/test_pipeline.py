"""The running pipeline does what the planner reads from `stage_orders`."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from megasel.parallel import pipeline
from megasel.parallel.schedule import even_split, stage_orders
from tests.parallel.test_schedule import KINDS, late_orders, torchs_orders
from tests.steps import INTERLEAVED, PP2, PP3, TINY, reader_for, with_trainers

SHORT = f"{TINY} --seq-length 8 --micro-batch-size 1 "


def observed_orders(trainer, _case):
    """Of an iteration, an evaluation and another iteration. Only a link's transfers are noted."""
    order, inboxes = [], {stage.stage_index: stage._inbox for stage in trainer._pipeline._stages}

    def watch(index):
        def note(_chunk, inputs, output):
            microbatch = inputs[1].samples[0]
            order.append(("F", index, microbatch))
            if output.requires_grad:
                output.register_hook(lambda _: order.append(("B", index, microbatch)))

        return note

    def post(ops, original=dist.batch_isend_irecv):
        if ops[0].group is trainer.mesh.pp.handle:
            return original(ops)
        order.extend(
            ("RECV_F" if side < 0 else "RECV_B", index, microbatch)
            for index, inbox in inboxes.items()
            for (side, microbatch), (buffer, _) in inbox.items()
            if buffer is ops[0].tensor
        )
        if ops[0].op is dist.isend:
            kind, index, microbatch = next(a for a in reversed(order) if a[0] in "FB")
            order.append((f"SEND_{kind}", index, microbatch))
        return original(ops)

    for index, chunk in trainer.chunks.items():
        chunk.register_forward_hook(watch(index))
    orders = []
    with reader_for(trainer) as reader, patch.object(dist, "batch_isend_irecv", post):
        batch = reader.read(0)
        for run in (trainer.step, lambda batch: trainer.evaluate([batch]), trainer.step):
            run(batch)
            orders.append(order[:])
            order.clear()
    assert not any(inboxes.values())
    return orders


def expected_orders(order, kinds=KINDS):
    training = [tuple(action) for action in order if action.kind in kinds]
    return [training, [action for action in training if action[0].endswith("F")], training]


@pytest.mark.parametrize(("stages", "layout", "counts"), [(2, PP2, [1, 5]), (3, PP3, [2, 3, 7])])
def test_passes_run_in_the_planned_order(stages, layout, counts):
    cases = [f"{SHORT} {layout} --global-batch-size {count}" for count in counts]
    for count, orders in zip(counts, with_trainers(stages, observed_orders, cases), strict=True):
        planned = stage_orders(stages, 1, count)
        assert list(orders) == [expected_orders(own, ("F", "B")) for own in planned]


def interleaved(stages, chunks, count):
    return (
        f"{SHORT} {INTERLEAVED} --pipeline-model-parallel-size {stages} "
        f"--num-layers {stages * chunks} --global-batch-size {count}"
    )


@pytest.mark.parametrize(
    ("stages", "shapes"),
    [(2, [(2, 1), (2, 3), (2, 6), (3, 4)]), (3, [(2, 2), (3, 6)]), (4, [(2, 10)])],
)
def test_interleaved_transfers_are_posted_where_planned(stages, shapes):
    cases = [interleaved(stages, *shape) for shape in shapes]
    for shape, orders in zip(shapes, with_trainers(stages, observed_orders, cases), strict=True):
        assert list(orders) == [expected_orders(own) for own in late_orders(stages, *shape)]


def observed_with_torchs_placement(trainer, case):
    own = trainer._pipeline
    with patch.object(pipeline, "interleaved_orders", lambda _: torchs_orders(2, 2, 6)):
        trainer._pipeline = pipeline.Pipeline(
            {s.stage_index: s.replica for s in own._stages},
            trainer.mesh,
            6,
            own._stages[0]._new_buffer().shape,
            torch.float32,
        )
    return observed_orders(trainer, case)


def test_control_the_watch_tells_torchs_placement_apart():
    (orders,) = with_trainers(2, observed_with_torchs_placement, [interleaved(2, 2, 6)])
    assert list(orders) == [expected_orders(own) for own in torchs_orders(2, 2, 6)]
    assert list(orders) != [expected_orders(own) for own in late_orders(2, 2, 6)]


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
