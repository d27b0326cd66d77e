"""Architectures that were written without megasel in mind, under both kinds of budget."""

import gc
import re
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import megasel
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture.head.source import PIECE_ELEMENTS
from megasel.sizes import parse_size
from tests.capture.models import Trained, train
from tests.capture.zoo import ZOO
from tests.ranks import on_ranks

# Each step's length, and the padding of its first row. Without padding, many models make no mask.
BATCHES = [(40, 5), (48, 0), (33, 9), (64, 3), (40, 5)]
# The activation budget, which every model can reach even with its key-value cache.
SHARE = 0.4
# How far the layers may be from it. A tiny model may miss it by one whole tensor, from below.
ABOVE, BELOW = 0.02, 0.1
# A few of each family. Each needs three fresh processes, since the budget is the whole process's.
UNDER_MEMORY_BUDGET = [
    "gptj",
    "mixtral_loop",
    "deepseek_v3",
    "mamba",
    "qwen3_next",
    "recurrent_gemma",
    "bart",
    "swin",
    "wav2vec2",
    "llava",
]


@pytest.fixture
def meter():
    meter = MemoryMeter(torch.device("cpu"))
    yield meter
    meter.close()


@dataclass
class Run:
    trained: Trained
    # By step: the bytes that the layers keep for backward, with any key-value cache.
    kept: list[int]
    # By layer: the bytes that its first call left allocated.
    first_growth: dict[str, int]
    # The layers that the last step called.
    last_called: set[str]


def held_outside_of_layers(architecture, meter):
    """By step: what a forward pass leaves allocated if the layers save nothing, less any cache."""
    model, batches, held = architecture.build(), iter(BATCHES), []

    def saving_nothing(forward, *args, **kwargs):
        with saved_tensors_hooks(lambda _: None, lambda _: None):
            return forward(*args, **kwargs)

    def forward_only(model):
        batch, start = architecture.batch(*next(batches)), meter.live_bytes()
        loss, _logits = attrgetter("loss", "logits")(model(**batch))
        held.append(meter.live_bytes() - start)
        return loss.detach()

    for layer in architecture.layers_of(model).values():
        layer.forward = partial(saving_nothing, layer.forward)
    gc.collect()  # An earlier model must not be freed in the middle of a measurement.
    train(model, None, steps=len(BATCHES), step=forward_only)
    return held


def run(architecture, options, meter, outside):
    """Train on `BATCHES`, with `options` for megasel or plain without."""
    model, batches = architecture.build(), iter(BATCHES)
    kept, before, growth, called = [], {}, {}, set()

    def enter(name, *_):
        called.add(name)
        if name not in before:
            before[name] = meter.live_bytes()

    def leave(name, *_):
        if name not in growth:
            growth[name] = meter.live_bytes() - before[name]

    def loss_of(model):
        batch, start = architecture.batch(*next(batches)), meter.live_bytes()
        called.clear()
        output = model(**batch)
        kept.append(meter.live_bytes() - start - outside[len(kept)])
        return output.loss

    for name, layer in architecture.layers_of(model).items():
        layer.register_forward_pre_hook(partial(enter, name))
        layer.register_forward_hook(partial(leave, name))
    gc.collect()
    return Run(train(model, loss_of, options, len(BATCHES)), kept, growth, called)


def plain_and_planned(architecture, options, meter):
    """The logits stay plain in both runs, so that only the layers' bytes differ."""
    outside = held_outside_of_layers(architecture, meter)
    with mock.patch.dict(PIECE_ELEMENTS, cpu=1 << 40):
        return run(architecture, None, meter, outside), run(architecture, options, meter, outside)


def planned_blocks(report):
    """The names above the report's tables, where `a.0-1, 3:` stands for a.0, a.1 and a.3."""
    names = set()
    for heading in re.findall(r"^(.+):$", report, re.MULTILINE):
        parent = ""
        for item in heading.split(", "):
            own_parent, _, ends = item.rpartition(".")
            parent = own_parent or parent
            first, _, last = ends.partition("-")
            children = range(int(first), int(last) + 1) if last else [first]
            names |= {f"{parent}.{child}" for child in children}
    return names


def check_bytes(plain, planned, budget):
    shares = [own / full for own, full in zip(planned.kept, plain.kept, strict=True)]
    assert 0 < min(shares) <= max(shares) <= budget + ABOVE, f"keeps too much: {shares}"
    # The first step keeps the least that it can, since nothing has been timed yet.
    assert min(shares[1:]) >= budget - BELOW, f"keeps too little: {shares}"


@pytest.mark.parametrize("name", ZOO)
def test_equal_bits_a_plan_for_every_layer_and_the_bytes_of_the_budget(name, meter):
    architecture = ZOO[name]
    plain, planned = plain_and_planned(architecture, {"activation_budget": SHARE}, meter)

    assert all(number.isfinite().all() for number in plain.trained.numbers)
    assert planned.trained == plain.trained
    assert not planned.trained.warnings

    layers = architecture.layers_of(architecture.build())
    assert layers
    assert planned.trained.is_planned
    assert planned_blocks(str(planned.trained.handle)) >= set(layers)
    for layer in layers:
        assert planned.first_growth[layer] < 0.7 * plain.first_growth[layer], layer

    check_bytes(plain, planned, SHARE)


@pytest.mark.parametrize("name", ZOO)
def test_equal_bits_with_lazy_logits_outer_modules_and_dropped_inputs(name):
    """The first step under a memory budget takes every last resort that keeps the bits."""
    architecture = ZOO[name]

    def loss_of(model):
        return model(**architecture.batch(*BATCHES[0])).loss

    plain = train(architecture.build(), loss_of, None, steps=1)
    planned = train(architecture.build(), loss_of, {"memory_budget": "20GiB"}, steps=1)
    planned.handle.remove()
    assert planned == plain
    assert planned.replays[0]


@pytest.mark.parametrize("name", ["llama", "mamba", "resnet"])
@pytest.mark.parametrize("options", [None, {"activation_budget": 1}], ids=["plain", "keeping all"])
def test_the_check_of_bytes_fails_when_nothing_is_dropped(name, options, meter):
    with pytest.raises(AssertionError, match="keeps too much"):
        check_bytes(*plain_and_planned(ZOO[name], options, meter), SHARE)


def test_the_report_leaves_out_of_its_totals_the_layers_that_layerdrop_skipped(meter):
    plain, planned = plain_and_planned(ZOO["wav2vec2"], {"activation_budget": SHARE}, meter)
    assert planned.last_called < set(planned.first_growth), "this seed must skip a layer at the end"
    said = re.search(r"keep (.+) instead of (.+):", str(planned.trained.handle)).groups()
    assert list(map(parse_size, said)) == pytest.approx(
        [planned.kept[-1], plain.kept[-1]], rel=0.05
    )


def peaks(name, memory_budget, batches):
    """The allocator's peak in each step, and the losses. Call it in a fresh process."""
    meter, architecture = MemoryMeter(torch.device("cpu")), ZOO[name]
    model, found, losses = architecture.build(), [], []
    optimizer = torch.optim.AdamW(model.parameters())
    if memory_budget:
        megasel.selective_recompute(model, memory_budget=memory_budget)
    np.random.seed(0)
    for length, padding in batches:
        with meter.record() as memory:
            loss = model(**architecture.batch(length, padding)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(memory.peak_bytes)
        losses.append(loss.item())
    return found, losses


@cache
def plain_peaks_and_smallest_budget(name):
    return on_ranks(1, peaks, name, None, BATCHES)[0], on_ranks(1, smallest_memory_budget, name)[0]


def smallest_memory_budget(name):
    """What megasel names for the longest batch, when it refuses a budget."""
    with pytest.raises(ValueError, match="cannot be met") as error:
        peaks(name, "1KiB", [max(BATCHES)])
    return parse_size(re.search(r"smallest that can is (\S+)\.", str(error.value))[1])


@pytest.mark.parametrize("name", UNDER_MEMORY_BUDGET)
def test_a_tight_memory_budget_is_met_and_used(name):
    (plain_peaks, plain_losses), smallest = plain_peaks_and_smallest_budget(name)
    budget = (3 * smallest + max(plain_peaks)) // 4
    [(found, losses)] = on_ranks(1, peaks, name, budget, BATCHES)
    assert losses == plain_losses
    assert 0.85 * budget < max(found) <= budget < 0.9 * max(plain_peaks)


@pytest.mark.parametrize("name", ["gptj", "qwen3_next"])
def test_the_smallest_memory_budget_is_met_when_shorter_batches_come_first(name):
    """These layers have parallel branches, so their backward peak depends on what they keep."""
    _, smallest = plain_peaks_and_smallest_budget(name)
    [(found, _)] = on_ranks(1, peaks, name, smallest, BATCHES)
    assert max(found) <= smallest
