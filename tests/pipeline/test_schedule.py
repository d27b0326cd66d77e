"""Lists of actions, against torch's own schedules and with transfers that block as NCCL's do."""

import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
from torch.distributed.pipelining import ScheduleInterleaved1F1B

from megasel.parallel.mesh import Mesh
from megasel.pipeline.action import FORWARD_KINDS, RECEIVE_OF, Action, ActionKind
from megasel.pipeline.schedule import Schedule, VSchedule, ZeroBubble, even_split
from megasel.recompute.plan import IdleRecompute
from tests.pipeline.simulation import simulate


def usual_seconds(action):
    return 1 if action.kind is ActionKind.FORWARD else 2


def random_schedule(seed, most=24):
    """Too few microbatches for the stages, and uneven rounds too."""
    pick = random.Random(seed)
    while True:
        stages, chunks, count = pick.randint(2, 8), pick.randint(1, 4), pick.randint(1, most)
        if seed % 2:
            return ZeroBubble(stages, 1, count) if chunks == 1 else VSchedule(stages, 2, count)
        if chunks == 1 or count % max(1, count // stages) == 0:
            return Schedule(stages, chunks, count)


def torchs_orders(schedule):
    """Of its interleaved schedule, which posts receives early."""
    sizes = {"num_stages": schedule.stages * schedule.chunks, "group_size": schedule.stages}
    own = range(0, sizes["num_stages"], schedule.stages)
    stages = [SimpleNamespace(**sizes, group_rank=0, stage_index=n, submod=None) for n in own]
    orders = ScheduleInterleaved1F1B(stages, schedule.microbatches).pipeline_order_with_comms
    return [
        [
            Action(ActionKind(a.computation_type.value), a.stage_index, a.microbatch_index)
            for a in orders[rank]
            if a.microbatch_index is not None
        ]
        for rank in range(schedule.stages)
    ]


def without(verb, order):
    return [action for action in order if not action.kind.startswith(verb)]


def finishes_if_posting_blocks(orders):
    """Each end of a transfer waits for the other, as when NCCL first connects two ranks."""
    queues = [[a for a in reversed(order) if not a.is_pass] for order in orders]
    while any(queues):
        ends = defaultdict(list)
        for queue in filter(None, queues):
            ends[queue[-1].receiver].append(queue)
        met = [queue for both in ends.values() if len(both) == 2 for queue in both]
        if not met:
            return False
        for queue in met:
            queue.pop()
    return True


def by_link(schedule, orders, verb):
    """What each pair of ranks posts on each group. NCCL matches them in order, without tags."""
    links = defaultdict(list)
    mesh = SimpleNamespace(pp=SimpleNamespace(size=schedule.stages), links=range(6))
    for action in (a for order in orders for a in order if a.kind.startswith(verb)):
        sender, receiver, forwards = schedule.route(action)
        links[sender, receiver, Mesh.link(mesh, sender, forwards)].append(action.receiver)
    return links


def is_in_a_valid_order(schedule, passes):
    """Each pass runs once, and starts after the one whose result it takes has ended."""
    by_action = {each.action: each for own in passes for each in own}

    def source(kind, chunk, microbatch):
        if kind is ActionKind.FORWARD:
            return Action(ActionKind.FORWARD, chunk - 1, microbatch)
        if kind is ActionKind.WEIGHT_GRAD:
            return Action(ActionKind.BACKWARD, chunk, microbatch)
        if chunk == schedule.last_chunk:
            return Action(ActionKind.FORWARD, chunk, microbatch)
        return Action(ActionKind.BACKWARD, chunk + 1, microbatch)

    takers = (action for action in by_action if action[:2] != (ActionKind.FORWARD, 0))
    return len(by_action) == sum(map(len, passes)) and all(
        by_action[source(*action)].end <= by_action[action].start for action in takers
    )


@pytest.mark.quick
def test_1f1b_written_out():
    def text(order):
        return " ".join(f"{kind}{microbatch}" for kind, _, microbatch in order)

    first, last = map(text, Schedule(2, 1, 3).orders)
    assert first == "F0 SEND_F0 F1 SEND_F1 RECV_B0 B0 F2 SEND_F2 RECV_B1 B1 RECV_B2 B2"
    assert last == "RECV_F0 F0 RECV_F1 B0 SEND_B0 F1 B1 RECV_F2 SEND_B1 F2 B2 SEND_B2"


@pytest.mark.parametrize("seed", range(60))
def test_no_deadlock_and_both_ends_of_a_link_agree(seed):
    schedule = random_schedule(seed)
    evaluation = [[a for a in order if a.kind in FORWARD_KINDS] for order in schedule.orders]
    for orders, kinds in ((schedule.orders, 2), (evaluation, 1)):
        pick = random.Random(seed)
        passes = simulate(orders, lambda _, pick=pick: pick.uniform(1, 9), 0.5)
        for stage, own in enumerate(passes):
            has_w = kinds > 1 and schedule.defers(stage)
            assert len(own) == (kinds + has_w) * schedule.chunks * schedule.microbatches
        assert is_in_a_valid_order(schedule, passes)
        assert finishes_if_posting_blocks(orders)
        assert by_link(schedule, orders, "SEND") == by_link(schedule, orders, "RECV")
    if schedule.chunks > 1 and schedule.name == "1f1b":
        for order, torchs in zip(schedule.orders, torchs_orders(schedule), strict=True):
            assert sorted(order) == sorted(torchs)
            assert without("RECV", order) == without("RECV", torchs)


@pytest.mark.parametrize("seed", range(60))
def test_repeating_a_round_gives_the_whole_list(seed):
    schedule = replace(random_schedule(seed, most=70), gathers_once=seed % 4 > 1)
    assert [schedule.actions(stage) for stage in range(schedule.stages)] == schedule.orders


def test_control_weight_gradients_before_their_backward_pass_are_no_valid_order():
    schedule = ZeroBubble(2, 1, 3)
    first, last = schedule.orders
    assert not is_in_a_valid_order(
        schedule, simulate([first, last[-1:] + last[:-1]], usual_seconds)
    )


def test_idle_recomputation_precedes_its_backward_pass_in_every_repeat_of_its_round():
    early = IdleRecompute(8, ((0, 0, 1), (0, 3, 2), (0, 7, 1)))
    passes = [a for a in Schedule(2, 1, 12).actions(0, early) if a.kind in "RB"]
    text = " ".join(f"{kind}{microbatch}" for kind, _, microbatch in passes)
    assert text == "R0 B0 B1 B2 R3 R3 B3 B4 R5 R5 B5 B6 R7 R7 B7 B8 B9 B10 R11 B11"
    assert Schedule(2, 1, 7).actions(0, early) == Schedule(2, 1, 7).actions(0)


@pytest.mark.quick
def test_recomputing_during_a_wait_is_free():
    def end(*passes):
        orders = [Schedule(2, 1, 1).actions(stage, IdleRecompute(1, passes)) for stage in range(2)]
        return simulate(orders, usual_seconds, replays=[[2, 2], []])[0][-1].end

    # The first stage waits for 3 seconds.
    assert [end(), end((0, 0, 1)), end((0, 0, 2))] == [10, 8, 7]


@pytest.mark.quick
@pytest.mark.parametrize("stages", [2, 3, 4, 7, 8])
def test_zero_bubble_and_v_have_their_published_bubbles_and_memory(stages):
    """Qi et al. 2023 and 2024, where F, B and W take as long. In units of a stage's F."""

    def bubble_and_held(schedule):
        def seconds(action):
            is_whole = action.kind is ActionKind.BACKWARD and not schedule.defers(action.chunk)
            return (2 if is_whole else 1) / schedule.chunks

        passes = [each for own in simulate(schedule.orders, seconds) for each in own]
        forwards = (each for each in passes if each.action.kind is ActionKind.FORWARD)
        held = (sum(each.in_flight) + sum(each.deferred) + 1 for each in forwards)
        return max(p.end for p in passes) - 3 * schedule.microbatches, max(held) / schedule.chunks

    bubble, held = bubble_and_held(Schedule(stages, 1, 3 * stages))
    assert bubble_and_held(ZeroBubble(stages, 1, 3 * stages)) == (bubble / 3, held)
    v_bubble, v_held = bubble_and_held(VSchedule(stages, 2, 3 * stages))
    assert v_bubble <= bubble / 2
    assert v_held <= held / 2 + 1


def test_a_long_schedule_is_built_from_a_short_one():
    schedule = Schedule(16, 8, 2048)
    assert schedule.shortened() == Schedule(16, 8, 64)
    assert len(schedule.actions(1)) == 8 * 2048 * 6
    assert "orders" not in vars(schedule)


@pytest.mark.parametrize(("stages", "chunks", "count"), [(4, 1, 9), (4, 2, 8), (3, 4, 12)])
def test_the_bubble_and_the_microbatches_in_flight_are_the_published_ones(stages, chunks, count):
    """Narayanan et al. 2021 for the time, and Korthikanti et al. 2022 for the first stage."""
    passes = simulate(Schedule(stages, chunks, count).orders, usual_seconds)
    assert passes[0][-1].end == 3 * (chunks * count + stages - 1)
    most = 1 + max(sum(each.in_flight) for each in passes[0])
    assert most == stages * chunks + (stages - 1) * (chunks > 1)


def test_control_receives_just_before_their_own_passes_deadlock():
    def latest(order):
        for action in without("RECV", order):
            if action.is_pass:
                receive = action.with_kind(RECEIVE_OF[action.kind])
                if receive in order:
                    yield receive
            yield action

    with pytest.raises(ValueError, match="deadlocks"):
        simulate([list(latest(order)) for order in Schedule(4, 2, 8).orders], usual_seconds)


def test_control_stages_that_all_send_first_deadlock_only_if_posting_blocks():
    orders = Schedule(2, 2, 8).orders
    for order in orders:
        for at in range(len(order) - 1, 0, -1):
            if order[at].kind.startswith("SEND") and order[at - 1].kind.startswith("RECV"):
                order[at - 1], order[at] = order[at], order[at - 1]
    simulate(orders, usual_seconds)
    assert not finishes_if_posting_blocks(orders)


def passes_beside_a_waiting_receive(orders):
    passes = {each.action: each for own in simulate(orders, usual_seconds) for each in own}
    count = 0
    for order in orders:
        senders = []
        for action in order:
            if action in passes:
                count += any(passes[each].end > passes[action].start for each in senders)
            elif action.kind.startswith("RECV"):
                senders.append(action.receiver._replace(chunk=action.chunk - action.direction))
    return count


@pytest.mark.parametrize("shape", [(2, 2, 8), (3, 3, 6), (4, 2, 16)])
def test_no_pass_runs_beside_a_waiting_receive(shape):
    late, early = Schedule(*shape).orders, torchs_orders(Schedule(*shape))
    assert passes_beside_a_waiting_receive(late) == 0 < passes_beside_a_waiting_receive(early)


def test_a_pass_waits_for_its_input_and_its_transfer():
    passes = simulate(Schedule(2, 1, 1).orders, usual_seconds, 0.5)
    times = [[(each.start, each.end) for each in own] for own in passes]
    assert times == [[(0, 1), (5, 7)], [(1.5, 2.5), (2.5, 4.5)]]


@pytest.mark.parametrize(
    ("layers", "split"),
    [(8, (2, 2, 2, 2)), (9, (2, 2, 3, 2)), (10, (2, 3, 3, 2)), (11, (3, 3, 3, 2))],
)
def test_spare_layers_keep_away_from_the_vocabulary(layers, split):
    assert even_split(layers, 4) == split
