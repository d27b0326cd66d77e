"""Interleaved orders, played out with transfers that block as NCCL's do."""

import random
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import pytest

from megasel.device.torch_private import actions_of, interleaved_schedule
from megasel.parallel.schedule import Action, Span, interleaved_orders, pass_spans, stage_orders

KINDS = ("F", "B", "RECV_F", "RECV_B", "SEND_F", "SEND_B")


def late_orders(*shape):
    return interleaved_orders(interleaved_schedule(*shape))


def torchs_orders(*shape):
    """With the receives where torch's schedule would post them."""
    orders = actions_of(interleaved_schedule(*shape), KINDS)
    return [[Action(*action) for action in order] for order in orders]


class DeadlockError(Exception):
    pass


class Played(NamedTuple):
    seconds: float
    # When each end of a transfer was posted, by the pass that takes it, in the order of posting.
    sent: dict
    asked: dict


def usual_seconds(action):
    return 1 if action.kind == "F" else 2


def taker_of(action):
    """The pass itself, or the one that a transfer is for."""
    step = {"SEND_F": +1, "SEND_B": -1}.get(action.kind, 0)
    return Action(action.kind[-1], action.chunk + step, action.microbatch)


def play(orders, seconds=usual_seconds, kinds="FB", posting_blocks=False):
    """A transfer needs both its ends. A pass waits for its input, and a send for the one before.

    With `posting_blocks`, each end waits for the other, as when NCCL first connects two ranks.
    """
    queues = [[a for a in reversed(order) if a.kind[-1] in kinds] for order in orders]
    passes = {action for queue in queues for action in queue if action.kind in "FB"}
    clocks, awaited, latest = [0] * len(orders), [None] * len(orders), [None] * len(orders)
    sent, asked = {}, {}
    while left := sum(map(len, queues)):
        for stage, queue in enumerate(queues):
            while queue:
                action, taker = queue[-1], taker_of(queue[-1])
                is_send, needed = action.kind.startswith("SEND"), [awaited[stage]]
                needed += [latest[stage]] * is_send + [action] * (action.source in passes)
                needed = [each for each in needed if each]
                if not all(each in sent and each in asked for each in needed):
                    break
                posts = (end[each] for each in needed for end in (sent, asked))
                clocks[stage] = max([clocks[stage], *posts])
                if queue.pop() in passes:
                    clocks[stage] += seconds(action)
                    continue
                (sent if is_send else asked)[taker] = clocks[stage]
                latest[stage] = taker if is_send else latest[stage]
                awaited[stage] = taker if posting_blocks else None
        if left == sum(map(len, queues)):
            raise DeadlockError
    return Played(max(clocks), sent, asked)


def by_link(transfers, stages):
    links = defaultdict(list)
    for action in transfers:
        links[action.chunk % stages, action.kind].append(action)
    return links


def random_shape(pick):
    """Any that torch accepts: too few microbatches for the stages, and uneven rounds too."""
    while True:
        stages, chunks, count = pick.randint(2, 8), pick.randint(2, 4), pick.randint(1, 24)
        if count % max(1, count // stages) == 0:
            return stages, chunks, count


@pytest.mark.parametrize("seed", range(60))
def test_no_deadlock_and_both_ends_of_a_link_agree(seed):
    pick = random.Random(seed)
    stages, chunks, count = shape = random_shape(pick)
    orders = late_orders(*shape)
    # In evaluation, backward passes and their transfers do nothing.
    for kinds, posting_blocks in product(("FB", "F"), (False, True)):
        played = play(orders, lambda _: pick.uniform(0.1, 5), kinds, posting_blocks)
        assert len(played.sent) == len(kinds) * (stages * chunks - 1) * count
        assert by_link(played.sent, stages) == by_link(played.asked, stages)
    for order, torchs in zip(orders, torchs_orders(*shape), strict=True):
        assert sorted(order) == sorted(torchs)
        assert without("RECV", order) == without("RECV", torchs)


def without(verb, order):
    return [action for action in order if not action.kind.startswith(verb)]


def test_the_planner_is_told_the_same_order():
    assert stage_orders(3, 2, 6) == [without("SEND", order) for order in late_orders(3, 2, 6)]


def test_control_receives_just_before_their_own_passes_deadlock():
    def latest(order):
        for action in without("RECV", order):
            if (receive := action._replace(kind=f"RECV_{action.kind}")) in order:
                yield receive
            yield action

    with pytest.raises(DeadlockError):
        play([list(latest(order)) for order in late_orders(4, 2, 8)])


def test_control_stages_that_all_send_first_deadlock_only_if_posting_blocks():
    orders = late_orders(2, 2, 8)
    for order in orders:
        for at in range(len(order) - 1, 0, -1):
            if order[at].kind.startswith("SEND") and order[at - 1].kind.startswith("RECV"):
                order[at - 1], order[at] = order[at], order[at - 1]
    play(orders)
    with pytest.raises(DeadlockError):
        play(orders, posting_blocks=True)


def test_control_swapped_receives_show_in_a_links_order():
    orders = late_orders(2, 2, 4)
    first = orders[1].index(Action("RECV_F", 1, 0))
    orders[1].remove(Action("RECV_F", 1, 1))
    orders[1].insert(first, Action("RECV_F", 1, 1))
    played = play(orders)
    assert by_link(played.sent, 2) != by_link(played.asked, 2)


def passes_beside_a_waiting_receive(orders):
    played, spans = play(orders), pass_spans(orders, usual_seconds)
    count = 0
    for order in orders:
        waiting = []
        for action in order:
            if action in spans:
                count += any(played.sent[each] > spans[action].start for each in waiting)
            elif action.kind.startswith("RECV"):
                waiting.append(taker_of(action))
    return count


@pytest.mark.parametrize("shape", [(2, 2, 8), (3, 3, 6), (4, 2, 16)])
def test_no_pass_runs_beside_a_waiting_receive_and_none_is_delayed(shape):
    late, early = late_orders(*shape), torchs_orders(*shape)
    assert passes_beside_a_waiting_receive(late) == 0 < passes_beside_a_waiting_receive(early)
    assert play(late).seconds == play(early).seconds


def test_a_pass_waits_for_its_input_and_its_transfer():
    assert pass_spans(stage_orders(2, 1, 1), usual_seconds, 0.5) == {
        Action("F", 0, 0): Span(0, 1),
        Action("F", 1, 0): Span(1.5, 2.5),
        Action("B", 1, 0): Span(2.5, 4.5),
        Action("B", 0, 0): Span(5, 7),
    }
