"""A budget holds in every step, by the allocator's own account, while the steps change.

Each run has a process of its own, since a memory budget is about all tensors of a process.
"""

import re
import warnings
from dataclasses import dataclass, field

import pytest
import torch

import megasel
from megasel.device.memory import MemoryMeter
from megasel.sizes import parse_size
from tests.capture.models import family, family_loss, stack, stack_loss
from tests.ranks import on_ranks

SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 192,
    "head_dim": 16,
    "vocab_size": 1024,
    "attention_dropout": 0.0,
    "use_cache": True,
}
ROWS = 4


@dataclass(frozen=True)
class Step:
    length: int = 128
    # How many of the last tokens get logits. 0 is all of them.
    logits: int = 0
    # How many of the first layers are frozen, along with the embedding.
    frozen_layers: int = 0
    use_cache: bool = False
    # How many models take part. Each is built, and given to megasel, when it is first needed.
    models: int = 1


@dataclass
class Run:
    peaks: list = field(default_factory=list)
    losses: list = field(default_factory=list)
    report: str = ""
    # If a step was refused: the message, and whether that step changed a weight.
    error: str = ""
    has_changed_weights: bool = False


def loss_of(model, step):
    model.requires_grad_(True)
    if step.frozen_layers:
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[: step.frozen_layers].requires_grad_(False)
    tokens = torch.randint(3, SHAPE["vocab_size"], (ROWS, step.length))
    labels = tokens[:, -step.logits :]
    return model(tokens, labels=labels, logits_to_keep=step.logits, use_cache=step.use_cache).loss


def checksums(models):
    return [weight.sum().item() for model in models for weight in model.parameters()]


def train(steps, budget):
    meter, run = MemoryMeter(torch.device("cpu")), Run()
    models, optimizers, handle = [], [], None
    for step in steps:
        while len(models) < step.models:
            models.append(family("llama", **SHAPE))
            optimizers.append(torch.optim.AdamW(models[-1].parameters()))
            if budget:
                handle = megasel.selective_recompute(models[-1], memory_budget=budget)
        before = checksums(models)
        try:
            with meter.record() as memory:
                loss = sum(loss_of(model, step) for model in models[: step.models])
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        except ValueError as error:
            run.error, run.has_changed_weights = str(error), checksums(models) != before
            break
        run.peaks.append(memory.peak_bytes)
        run.losses.append(loss.item())
    run.report = str(handle)
    return run


def trained(steps, budget=None):
    return on_ranks(1, train, steps, budget)[0]


def named_budget(error):
    return parse_size(re.search(r"the smallest that can is (\S+)\.", error)[1])


LONG, SHORT = Step(), Step(length=32)
CHANGES = {
    "long, short, long": [LONG, SHORT, LONG, SHORT, SHORT, LONG, LONG],
    "short, then long": [SHORT] * 3 + [LONG] * 3,
    "more logits": [Step(logits=8)] * 3 + [LONG] * 3,
    "weights unfrozen": [Step(frozen_layers=3)] * 3 + [LONG] * 3,
    "two models": [Step(models=2)] * 4,
    "a second model later": [LONG] * 3 + [Step(models=2)] * 3,
    "a second model in some steps": [Step(models=2), LONG, LONG] + [Step(models=2)] * 3,
    "cache turned on": [LONG] * 3 + [Step(use_cache=True)] * 3,
    "cache turned off": [Step(use_cache=True)] * 3 + [LONG] * 3,
}


@pytest.mark.parametrize("steps", CHANGES.values(), ids=CHANGES)
def test_a_memory_budget_holds_in_every_step_and_is_used(steps):
    plain = trained(steps)
    budget = int(0.7 * max(plain.peaks))
    run = trained(steps, budget)
    assert not run.error
    assert run.losses == plain.losses
    assert max(run.peaks) <= budget
    assert run.peaks[-1] > 0.9 * budget
    reported = parse_size(re.search(r"measured peak is (.+?),", run.report)[1])
    assert reported == pytest.approx(max(run.peaks), rel=0.03)


def test_a_batch_that_cannot_fit_is_refused_before_the_update_with_a_budget_that_fits():
    steps = [SHORT] * 3 + [Step(length=256), SHORT, Step(length=256)]
    refused = trained(steps, "10MiB")
    assert len(refused.peaks) == 3
    assert max(refused.peaks) <= parse_size("12MiB")
    assert not refused.has_changed_weights

    budget = named_budget(refused.error)
    run = trained(steps, budget)
    assert not run.error
    assert 0.9 * budget < max(run.peaks) <= budget


def test_a_budget_below_the_weights_is_refused_in_the_first_step():
    refused = trained([LONG], "1MiB")
    assert "memory_budget=1.0 MiB cannot be met" in refused.error
    assert not refused.peaks
    assert not refused.has_changed_weights


def kept_by_the_blocks(lengths, share, changes):
    """For each step, the bytes that were allocated in the blocks and outlived them."""
    meter = MemoryMeter(torch.device("cpu"))
    # A plan drops whole tensors, so it takes a model's usual depth to come this near to a share.
    model = family("llama", num_hidden_layers=16, **changes)
    if share:
        megasel.selective_recompute(model, activation_budget=share)
    levels = []
    for module in (model.model.layers[0], model.model.norm):
        module.register_forward_pre_hook(lambda *_: levels.append(meter.live_bytes()))
    for length in lengths:
        family_loss(model, length).backward()
    return [after - before for before, after in zip(levels[::2], levels[1::2], strict=True)]


@pytest.mark.parametrize(
    "changes",
    # With dropout, attention on the CPU keeps tensors that grow with the square of the length.
    [{"use_cache": True, "attention_dropout": 0.0}, {"attention_dropout": 0.1}],
    ids=["as shipped", "quadratic attention"],
)
def test_an_activation_budget_holds_within_two_points_at_every_length(changes):
    lengths = [64, 64, 16, 128, 33, 100]
    plain = on_ranks(1, kept_by_the_blocks, lengths, None, changes)[0]
    for share in (0.2, 0.5):
        kept = on_ranks(1, kept_by_the_blocks, lengths, share, changes)[0]
        shares = [own / whole for own, whole in zip(kept, plain, strict=True)]
        assert max(shares) <= share + 0.002
        # The first step has no plan yet, and keeps the least that it can.
        assert min(shares[1:]) >= share - 0.02


def test_one_longer_batch_does_not_give_each_block_a_table_of_its_own():
    model = family("llama", num_hidden_layers=12)
    handle = megasel.selective_recompute(model, activation_budget=1.0)
    for length in (24, 24, 64, 24):
        family_loss(model, length).backward()
    assert str(handle).count("recomputed ops") == 1


def peaks_of_an_encoder(budget, shapes, passes=1):
    """With several `passes`, all forward passes of a step come before its first backward pass."""
    meter, peaks = MemoryMeter(torch.device("cpu")), []
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())
    megasel.selective_recompute(model, memory_budget=budget)
    for shape in shapes:
        with meter.record() as memory:
            for loss in [model(torch.randn(*shape, 64)).square().mean() for _ in range(passes)]:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        peaks.append(memory.peak_bytes / parse_size(budget))
    return peaks


def test_a_memory_budget_holds_when_as_many_tokens_come_in_longer_rows():
    [peaks] = on_ranks(1, peaks_of_an_encoder, "100MiB", [(32, 32)] * 4 + [(1, 1024)] * 3)
    assert 0.6 < peaks[-1] <= max(peaks) <= 1


def test_a_memory_budget_holds_over_two_forward_and_then_two_backward_passes():
    [peaks] = on_ranks(1, peaks_of_an_encoder, "40MiB", [(32, 32)] * 5, 2)
    assert 0.7 < peaks[-1] <= max(peaks) <= 1


def peaks_when_the_graph_is_retained_later():
    meter, model, peaks = MemoryMeter(torch.device("cpu")), family("llama", **SHAPE), []
    megasel.selective_recompute(model, memory_budget="16MiB")
    for step in range(7):
        with meter.record() as memory:
            loss = loss_of(model, LONG)
            if step > 3:
                loss.backward(retain_graph=True)
            loss.backward()
            model.zero_grad()
        peaks.append(memory.peak_bytes / 2**24)
    return peaks


def test_a_memory_budget_holds_when_backward_starts_to_retain_the_graph():
    [peaks] = on_ranks(1, peaks_when_the_graph_is_retained_later)
    assert 0.8 < min(peaks[3], peaks[-1]) <= max(peaks) <= 1


def peaks_and_warnings_when_the_loss_grows():
    """From the fifth step on, the loss holds memory that no size of the model shows."""
    meter = MemoryMeter(torch.device("cpu"))
    model = family("llama", **SHAPE)
    budget = parse_size("16MiB")
    megasel.selective_recompute(model, memory_budget=budget)
    peaks = []
    warning_counts = []
    for step in range(7):
        with meter.record() as memory, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loss = loss_of(model, LONG)
            scratch = torch.empty(budget // 8 if step >= 4 else 0, dtype=torch.uint8)
            loss.backward()
            del scratch
            model.zero_grad()
        peaks.append(memory.peak_bytes / budget)
        warning_counts.append(sum("over its memory_budget" in str(each.message) for each in caught))
    return peaks, warning_counts


def test_a_loss_that_grows_unforeseen_exceeds_the_budget_once_and_with_a_warning():
    [(peaks, warning_counts)] = on_ranks(1, peaks_and_warnings_when_the_loss_grows)
    assert warning_counts == [0, 0, 0, 0, 1, 0, 0]
    assert peaks[4] > 1
    assert 0.9 < min(peaks[5:]) <= max(peaks[5:]) <= 1


class HungryOptimizer(torch.optim.SGD):
    """It has a step of its own, so megasel cannot know its state beforehand."""

    def step(self):
        self.moments = torch.zeros(parse_size("4MiB"), dtype=torch.uint8)


def refusal_of_a_hungry_optimizer():
    model = stack()
    optimizer = HungryOptimizer(model.parameters())
    megasel.selective_recompute(model, memory_budget="2MiB")
    stack_loss(model).backward()
    with pytest.raises(ValueError, match="The optimizer's step took that") as refusal:
        optimizer.step()
    return str(refusal.value)


def test_state_that_cannot_be_predicted_is_refused_after_the_optimizers_first_step():
    [error] = on_ranks(1, refusal_of_a_hungry_optimizer)
    assert parse_size("4MiB") < named_budget(error) < parse_size("4.5MiB")


class OwnAdamW(torch.optim.AdamW):
    pass


def first_step_with(kind):
    model = torch.nn.Sequential(*(family("llama", **SHAPE).model.layers[0].mlp for _ in range(8)))
    optimizer, size = kind(model.parameters()), 4 * sum(map(torch.numel, model.parameters()))
    megasel.selective_recompute(model, memory_budget=int(2.9 * size))
    with pytest.raises(ValueError, match="cannot be met"):
        model(torch.randn(2, 64)).sum().backward()
    return bool(optimizer.state)


@pytest.mark.parametrize("kind", [OwnAdamW, torch.optim.Rprop, torch.optim.ASGD])
def test_state_that_will_not_fit_is_refused_before_the_optimizer_makes_it(kind):
    assert on_ranks(1, first_step_with, kind) == [False]
