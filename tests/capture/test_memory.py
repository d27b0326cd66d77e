"""The budgets hold, by the allocator's own account."""

import gc
import random
import re
from functools import partial

import pytest
import torch

import megasel
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture.calls import Call
from megasel.recompute.capture.levels import OpRanker
from megasel.sizes import parse_size
from tests.capture.models import both, family, family_loss, stack, stack_loss, train
from tests.ranks import on_ranks

LARGER = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 192, "head_dim": 16}


def measure(options, lengths=(128,) * 5, accumulate=1, twice_from=99):
    """Each step's peak, what the blocks keep in the last, and the report; in a fresh process."""
    meter, peaks, levels = MemoryMeter(torch.device("cpu")), [], []
    model = family("llama", **LARGER, attention_dropout=0.0)
    optimizer, handle = torch.optim.AdamW(model.parameters()), None
    if options == "whole":
        model.gradient_checkpointing_enable()
    elif options is not None:
        handle = megasel.selective_recompute(model, **options)
    try:
        for step, length in enumerate(lengths):
            with meter.record() as memory:
                for _ in range(accumulate):
                    calls = range(1 + (step >= twice_from))
                    sum(family_loss(model, length, rows=4) for _ in calls).backward()
                optimizer.step()
                optimizer.zero_grad()
            peaks.append(memory.peak_bytes)
    except ValueError as error:
        return str(error)
    model.model.layers[0].register_forward_pre_hook(lambda *_: levels.append(meter.live_bytes()))
    model.model.norm.register_forward_pre_hook(lambda *_: levels.append(meter.live_bytes()))
    family_loss(model, lengths[-1], rows=4)
    return peaks, levels[1] - levels[0], str(handle)


def saved_percent(report):
    return int(re.search(r"saved \((\d+)%\)", report)[1])


def measured(*arguments):
    return on_ranks(1, measure, *arguments)[0]


@pytest.fixture(scope="module")
def plain():
    return measured(None)


@pytest.fixture(scope="module")
def whole():
    return measured("whole")


@pytest.mark.parametrize("share", [0.15, 0.4, 0.7])
def test_an_activation_budget_is_met_and_used(plain, whole, share):
    peaks, kept, report = measured({"activation_budget": share})
    assert share - 0.03 < kept / plain[1] <= share
    assert peaks[0] <= 1.01 * whole[0][0]
    said = re.search(r"keep (.+) instead of (.+):", report).groups()
    assert list(map(parse_size, said)) == pytest.approx([kept, plain[1]], rel=0.02)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_memory_budget_is_met_and_used(plain, whole, accumulate):
    budget = (max(plain[0]) + max(whole[0])) // 2
    peaks, _, report = measured({"memory_budget": budget}, (128,) * 5, accumulate)
    assert max(peaks) <= budget < max(plain[0])
    assert min(peaks[2:]) > 0.9 * budget
    assert parse_size(re.search(r"predicted peak is (.+)\.", report)[1]) == pytest.approx(
        peaks[-1], rel=0.03
    )


def test_a_memory_budget_holds_when_sequences_grow(plain, whole):
    budget = (max(plain[0]) + 3 * max(whole[0])) // 4
    lengths = [32, 32, 32, 35, 64, 50, 70, 64, 128, 128, 120, 128]
    peaks, _, _ = measured({"memory_budget": budget}, lengths)
    assert 0.9 * budget < peaks[-1] <= max(peaks) <= budget


def test_a_memory_budget_is_planned_anew_when_the_model_is_called_twice(plain):
    budget = int(0.8 * max(plain[0]))
    peaks, _, _ = measured({"memory_budget": budget}, (128,) * 7, 1, 3)
    # Both calls of a block take the tighter of their two plans, which leaves some room unused.
    assert 0.85 * budget < peaks[-1] <= max(peaks[4:]) <= budget


def test_an_unreachable_memory_budget_names_one_that_is_reached():
    smallest = parse_size(
        re.search(r"smallest that can is (\S+)\.", measured({"memory_budget": "1MiB"}))[1]
    )
    assert 0.95 * smallest < max(measured({"memory_budget": smallest})[0]) <= smallest


def error_when_whole_blocks_get_more_rows(rows):
    model = stack(lambda _, hidden: hidden * hidden.mean().item())
    megasel.selective_recompute(model, memory_budget="2MiB")
    try:
        for count in (40, 40, 40, rows, rows):
            model(torch.randn(count, 16)).sum().backward()
    except ValueError as error:
        return str(error)
    return ""


def test_a_memory_budget_is_checked_again_when_blocks_without_a_plan_get_larger_inputs():
    assert on_ranks(1, error_when_whole_blocks_get_more_rows, 80) == [""]
    assert "cannot be met" in on_ranks(1, error_when_whole_blocks_get_more_rows, 8000)[0]


@pytest.mark.quick
def test_an_unreachable_activation_budget_names_one_that_is_reached():
    with pytest.raises(ValueError, match="cannot be met") as error:
        train(stack(), stack_loss, {"activation_budget": 0.01})
    smallest = float(str(error.value).split()[-1])
    assert both(stack, stack_loss, {"activation_budget": smallest}).is_planned
    with pytest.raises(ValueError, match="cannot be met"):
        train(stack(), stack_loss, {"activation_budget": smallest - 0.002})


def test_auto_recomputes_nothing_where_all_fits():
    planned = both(stack, stack_loss, {"memory_budget": "auto"})
    assert " 0 B saved" in str(planned.handle)
    first, *later = planned.replays
    assert first > 0, "the first step keeps the least"
    assert not any(later)


def test_calls_are_not_even_recorded_while_memory_is_ample(monkeypatch):
    recorded_calls = []
    record = Call.record

    def counted(*arguments):
        recorded_calls[-1] += 1
        return record(*arguments)

    def loss_of(model):
        recorded_calls.append(0)
        return stack_loss(model)

    monkeypatch.setattr(Call, "record", counted)
    train(stack(), loss_of, {"memory_budget": "64GiB"}).handle.remove()
    # The first step keeps the least, and the second shows that everything fits.
    assert recorded_calls == [3, 3, 0, 0]


def tanh_with_results_held(block, hidden):
    block.held = []
    for _ in range(6):
        hidden = hidden.tanh()
        block.held.append(hidden)
    return hidden


def test_early_blocks_leave_room_for_a_last_one_that_can_drop_little():
    def build():
        model = stack()
        model[-1].inner = tanh_with_results_held
        return model

    planned = both(build, stack_loss, {"activation_budget": 0.55})
    assert planned.is_planned
    assert 45 <= saved_percent(str(planned.handle)) <= 52


def test_lengths_and_padding_that_change_with_every_batch_need_few_timed_calls(monkeypatch):
    timed = []
    add_ranking = OpRanker.add_ranking

    def counted(*arguments):
        timed.append(1)
        add_ranking(*arguments)

    monkeypatch.setattr(OpRanker, "add_ranking", counted)

    def loss_of(model):
        draw = random.Random(torch.randint(1000, ()).item())
        return family_loss(model, draw.randint(20, 28), padded=draw.random() < 0.5)

    assert both(partial(family, "llama"), loss_of, steps=20).is_planned
    # Of 60 calls: the first three, and one with and one without a mask in each of two size classes.
    assert len(timed) <= 3 + 2 * 2


def growth_without_the_collector():
    meter, model, live = MemoryMeter(torch.device("cpu")), family("resnet"), []
    handle = megasel.selective_recompute(model, 0.3)
    for step in range(12):
        family_loss(model)  # A graph that never runs backward.
        family_loss(model).backward()
        if step == 3:
            gc.collect()
            gc.disable()
        live.append(meter.live_bytes())
    return live[-1] - live[3], str(handle)


def test_reference_counts_alone_free_everything():
    [(growth, report)] = on_ranks(1, growth_without_the_collector)
    assert growth == 0
    assert saved_percent(report) >= 70
