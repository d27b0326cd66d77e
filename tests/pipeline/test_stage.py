"""The running pipeline does what its list of actions says, which is what the planner simulates."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from megasel.pipeline.action import FORWARD_KINDS, Action, ActionKind
from megasel.pipeline.schedule import Schedule
from tests.pipeline.test_schedule import torchs_orders
from tests.ranks import pretrain
from tests.steps import INTERLEAVED, PP2, TINY, reader_for, take_steps, with_trainers


def observed_orders(trainer, _case):
    """Return what the stage does in an iteration, an evaluation and another iteration."""
    order, inputs = [], trainer._stage._inputs

    def watch(index):
        def note(_chunk, arguments, output):
            microbatch = arguments[1].samples[0]
            order.append(("F", index, microbatch))
            if output.requires_grad:
                output.register_hook(lambda _: order.append(("B", index, microbatch)))

        return note

    def post(ops, original=dist.batch_isend_irecv):
        (op,) = ops
        if op.op is dist.isend:
            kind, *rest = next(action for action in reversed(order) if action[0] in "FB")
            order.append((f"SEND_{kind}", *rest))
        else:
            kind, *rest = next(action for action in inputs if inputs[action] is op.tensor)
            order.append((f"RECV_{kind}", *rest))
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
    assert not inputs
    return orders


def expected(orders):
    return tuple([own, [a for a in own if a.kind in FORWARD_KINDS], own] for own in orders)


def flags_of(schedule):
    return (
        f"{TINY} --seq-length 8 --micro-batch-size 1 {INTERLEAVED * (schedule.chunks > 1)} "
        f"--pipeline-model-parallel-size {schedule.stages} "
        f"--num-layers {schedule.stages * schedule.chunks} "
        f"--global-batch-size {schedule.microbatches}"
    )


@pytest.mark.parametrize(
    ("stages", "shapes"),
    [
        (2, [(1, 1), (1, 13), (2, 1), (2, 3), (2, 12), (3, 4)]),
        (3, [(1, 2), (1, 7), (2, 2), (3, 6)]),
        (4, [(1, 5), (2, 10)]),
    ],
)
def test_passes_and_transfers_run_in_the_order_of_the_list(stages, shapes):
    schedules = [Schedule(stages, *shape) for shape in shapes]
    observed = with_trainers(stages, observed_orders, list(map(flags_of, schedules)))
    assert observed == [expected(schedule.orders) for schedule in schedules]


@pytest.mark.quick
def test_two_stages_run_their_lists_and_give_one_ranks_gradients():
    schedule = Schedule(2, 2, 4)
    flags = flags_of(schedule) + " --fp64"
    assert with_trainers(2, observed_orders, [flags]) == [expected(schedule.orders)]
    (alone,) = take_steps(1, [flags_of(Schedule(1, 1, 4)) + " --num-layers 4 --fp64"])
    (pipelined,) = take_steps(2, [flags])
    assert pipelined.losses == pytest.approx(alone.losses, rel=1e-12)
    torch.testing.assert_close(pipelined.gradients, alone.gradients, rtol=1e-8, atol=1e-12)


def most_unfinished_sends(trainer, _case):
    """Return the most sends that the stage had posted and not waited for, and those left over."""
    unfinished = []
    counts = []

    def post(operations, original=dist.batch_isend_irecv):
        (work,) = original(operations)
        if operations[0].op is dist.irecv:
            return [work]
        unfinished.append(work)
        counts.append(len(unfinished))
        return [SimpleNamespace(wait=lambda: unfinished.remove(work) or work.wait())]

    with reader_for(trainer) as reader, patch.object(dist, "batch_isend_irecv", post):
        trainer.step(reader.read(0))
    return max(counts), len(unfinished)


def test_a_stage_waits_for_each_send_before_the_next_and_before_it_ends():
    """The simulator and the predicted peak both count on this."""
    flags = flags_of(Schedule(2, 1, 4))
    assert with_trainers(2, most_unfinished_sends, [flags]) == [((1, 0), (1, 0))]


def observed_with_torchs_list(trainer, case):
    actions = torchs_orders(Schedule(2, 2, 6))[trainer.mesh.pp.rank]
    with patch.object(Schedule, "actions", lambda *_: actions):
        return observed_orders(trainer, case)


def test_control_another_list_gives_another_order():
    schedule = Schedule(2, 2, 6)
    (orders,) = with_trainers(2, observed_with_torchs_list, [flags_of(schedule)])
    assert orders == expected(torchs_orders(schedule)) != expected(schedule.orders)


class AllForwardFirst(Schedule):
    """The example in docs/extending.md."""

    repeats = 0

    def passes(self, stage):
        return [
            Action(kind, stage, microbatch)
            for kind in (ActionKind.FORWARD, ActionKind.BACKWARD)
            for microbatch in range(self.microbatches)
        ]


def use_all_forward_first():
    Schedule.of = lambda parallel, _, microbatches: AllForwardFirst(parallel.pp, 1, microbatches)


def test_a_new_schedule_is_run_and_predicted_with_no_other_change():
    flags = f"{TINY} {PP2} --global-batch-size 12 --train-iters 2"
    usual, new = (pretrain(flags, 2, prepare=p).metrics[1] for p in (None, use_all_forward_first))
    assert (new["loss"], new["grad_norm"]) == (usual["loss"], usual["grad_norm"])
    assert new["activation_bytes"] == [
        n * size for n, size in zip((3, 6), usual["activation_bytes"], strict=True)
    ]
    assert new["peak_bytes"] == pytest.approx(new["predicted_peak_bytes"], rel=0.005)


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
