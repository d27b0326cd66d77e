"""A call that leaves out what its template did not need stays right when it turns out to differ."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megasel
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture import storages
from megasel.recompute.capture.recording import Recording
from megasel.recompute.capture.templates import PartialRecorder
from tests.capture.models import counting_replays, family, family_loss, stack_loss, train
from tests.capture.test_kernels import memory_of
from tests.ranks import on_ranks

# Calls 1, 2 and 4 of a block are audited, and so recorded in full.
SURPRISING_STEP = 5


class Mixer(nn.Module):
    """Three matmuls, which no plan at a loose budget recomputes."""

    def __init__(self, surprise):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3)))
        self.surprise, self.calls = surprise, 0

    def forward(self, hidden, gate):
        self.calls += 1
        if self.calls == SURPRISING_STEP:
            hidden = self.surprise(hidden, gate)
        return self.layers(hidden)


class Gated(nn.Module):
    def __init__(self, surprise):
        super().__init__()
        self.mixer = Mixer(surprise)

    def forward(self, x):
        gate = (x.detach() > 0).float()
        hidden = x + gate
        for _ in range(6):
            hidden = F.leaky_relu(hidden + 0.1)
        return x + self.mixer(hidden, gate)


def build(surprise=lambda hidden, _: hidden):
    """The surprise is in the second and third of four blocks, which have the first as template."""
    torch.manual_seed(0)
    blocks = [Gated(surprise if n in (1, 2) else lambda hidden, _: hidden) for n in range(4)]
    return nn.Sequential(nn.Linear(16, 256), *blocks)


def with_an_unseen_write(hidden, gate):
    memory_of(gate)[:] = 3
    return hidden * gate


SURPRISES = {
    "more ops": lambda hidden, _: F.dropout(hidden.tanh(), 0.1),
    "a write": lambda hidden, gate: hidden * gate.mul_(3),
    "a write through data": lambda hidden, gate: hidden * gate.data.mul_(3),
    "an unseen write": with_an_unseen_write,
}


@pytest.fixture
def skipped(monkeypatch):
    """The names of the submodules that have run unrecorded."""
    names, call = [], PartialRecorder._call_submodule

    def noting(recorder, name, *args):
        names.append(name)
        return call(recorder, name, *args)

    monkeypatch.setattr(PartialRecorder, "_call_submodule", noting)
    return names


@pytest.mark.parametrize("name", SURPRISES)
def test_a_surprise_in_an_unrecorded_submodule(skipped, name):
    plain = train(build(SURPRISES[name]), stack_loss, None, SURPRISING_STEP)
    with counting_replays() as replayed:
        options = {"activation_budget": 0.6}
        assert train(build(SURPRISES[name]), stack_loss, options, SURPRISING_STEP) == plain
    assert replayed["leaky_relu"]
    assert skipped.count("mixer") >= 4


class Overwriting(torch.autograd.Function):
    """Its backward pass writes the gradient over its input, as Liger's functions do."""

    @staticmethod
    def forward(ctx, hidden):
        ctx.save_for_backward(hidden)
        return hidden.sin()

    @staticmethod
    def backward(ctx, gradient):
        hidden = ctx.saved_tensors[0].data
        return hidden.cos_().mul_(gradient)


class Branched(nn.Module):
    """The replayed branch reads what `habit(mixer, hidden)` may change in every step."""

    def __init__(self, habit):
        super().__init__()
        self.mixer, self.up = Mixer(None), nn.Linear(256, 256)
        self.mixer.shift = nn.Parameter(torch.zeros(256), requires_grad=False)
        self.mixer.forward = lambda hidden: self.mixer.layers(habit(self.mixer, hidden))

    def forward(self, x):
        hidden = self.up(x)
        branch = hidden - self.mixer.shift
        for _ in range(12):
            branch = F.leaky_relu(branch - 0.01, 0.5)
        return x + branch + self.mixer(hidden)


def no_habit(_mixer, hidden):
    return hidden


def moving_a_weight(mixer, hidden):
    mixer.shift.data.add_(0.3)
    return hidden


HABITS = {
    "all overwrite in backward": [lambda _, hidden: Overwriting.apply(hidden)] * 6,
    "one moves a weight": [no_habit] * 4 + [moving_a_weight] + [no_habit],
}


@pytest.mark.parametrize("name", HABITS)
def test_what_a_submodule_does_in_every_step_is_not_left_out(skipped, name):
    def branched():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(16, 256), *map(Branched, HABITS[name]))

    plain = train(branched(), stack_loss, None, 5)
    planned = train(branched(), stack_loss, {"activation_budget": 0.4}, 5)
    assert planned == plain
    assert planned.is_planned
    assert skipped


def test_a_templates_own_inputs_do_not_make_a_budget_seem_out_of_reach():
    """The second of T5's layers is the first to be given the position bias."""
    with pytest.raises(ValueError, match="smallest that can is") as refusal:
        train(
            family("t5", num_layers=6),
            partial(family_loss, length=64),
            {"activation_budget": 0.001},
        )
    smallest = float(str(refusal.value).rpartition(" ")[2])
    options = {"activation_budget": smallest}
    assert train(family("t5", num_layers=6), partial(family_loss, length=64), options, 5).is_planned


@pytest.mark.quick
def test_a_call_with_a_template_records_a_fraction_of_the_ops(monkeypatch):
    recorded, close = [], Recording.close
    model = family("llama", attention_dropout=0.0)
    megasel.selective_recompute(model, 0.7)
    for _ in range(4):
        family_loss(model).backward()
    monkeypatch.setattr(
        Recording, "close", lambda each: recorded.append(len(each.ops)) or close(each)
    )
    family_loss(model)
    template, partly_recorded, last = recorded
    assert 0 < 2 * partly_recorded < template == last


def share_kept_in_a_surprising_step(counts_unrecorded):
    if not counts_unrecorded:
        storages.StorageTracker.count_unrecorded = lambda *_: None
    meter, kept = MemoryMeter(torch.device("cpu")), []
    for budget in (None, 0.6):
        model = build(lambda hidden, _: hidden.sin().sin().sin())
        if budget:
            megasel.selective_recompute(model, budget)
        for _ in range(SURPRISING_STEP):
            hidden = model[0](torch.randn(200, 16))
            before = meter.live_bytes()
            for block in model[1:]:
                hidden = block(hidden)
            size = meter.live_bytes() - before
            hidden.sum().backward()
        kept.append(size)
    return kept[1] / kept[0]


def test_what_an_unrecorded_submodule_saves_is_counted():
    share = partial(on_ranks, 1, share_kept_in_a_surprising_step)
    assert 0.55 < share(True)[0] < 0.62 < share(False)[0]
