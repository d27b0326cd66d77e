"""The last resorts of a memory budget: sliced logits, sliced MLPs, and dropped inputs."""

import gc
import re
import weakref
from contextlib import closing
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import megasel
from megasel.device import matmul
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture import inputs
from megasel.recompute.capture.head import source
from megasel.recompute.capture.meter import CpuMeter
from megasel.recompute.capture.tokenwise import TokenwiseParts
from megasel.sizes import parse_size
from megasel.torch_private import TransparentMode
from tests.capture.models import Block, both, counting_replays, family, family_loss, train
from tests.capture.test_ecosystem import fsdp
from tests.ranks import on_ranks

AMPLE = {"memory_budget": "20GiB"}
WIDE_VOCABULARY = {"vocab_size": 4000, "num_hidden_layers": 4}
DEEP = {"num_hidden_layers": 15, "intermediate_size": 128}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(matmul, "MIN_SLICE_TOKENS", 8)
    monkeypatch.setitem(source.PIECE_ELEMENTS, "cpu", 32_000)


def bytes_in_process():
    """Return what a budget counts before any model exists, such as other tests' tensors."""
    gc.collect()
    meter = CpuMeter()
    meter.start(list)
    meter.stop()
    return meter.read(may_reset=False).live_bytes


def run_within(size, changes, exact, lengths=(128,) * 4, name="llama", retains_graph=False):
    """Train a model, and return the allocator's peak in each step and the final report."""
    with closing(MemoryMeter(torch.device("cpu"))) as meter:
        budget = bytes_in_process() + size
        model = family(name, attention_dropout=0.0, **changes)
        handle = megasel.selective_recompute(model, memory_budget=budget, exact=exact)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        peaks = []
        try:
            for length in lengths:
                with meter.record() as memory:
                    loss = family_loss(model, length, rows=16)
                    if retains_graph:
                        loss.backward(retain_graph=True)
                    loss.backward()
                    del loss
                    optimizer.step()
                    optimizer.zero_grad()
                peaks.append(memory.peak_bytes)
            return peaks, str(handle)
        finally:
            handle.remove()


def offered_sizes(changes, exact, name="llama", retains_graph=False):
    """Return the budgets that the error for an impossible one names."""
    with pytest.raises(ValueError, match="cannot be met") as refusal:
        run_within(1, changes, exact, name=name, retains_graph=retains_graph)
    sizes = re.findall(r"(?:can is|sums,) ([\d.]+\w+)", str(refusal.value))
    del refusal
    return [parse_size(size) - bytes_in_process() for size in sizes]


def test_the_error_names_a_budget_that_holds_either_way():
    exact, inexact = offered_sizes(WIDE_VOCABULARY, exact=True)
    logit_bytes = 16 * 128 * 4000 * 4
    assert logit_bytes < exact < 1.35 * logit_bytes
    assert inexact < 0.5 * exact
    peaks, report = run_within(exact, WIDE_VOCABULARY, exact=True)
    assert max(peaks) <= exact
    assert "hold one copy" in report
    peaks, report = run_within(inexact, WIDE_VOCABULARY, exact=False)
    assert max(peaks) <= inexact
    assert "once, a slice at a time" in report


def test_a_budget_with_room_takes_no_last_resort():
    _, report = run_within(1 << 30, WIDE_VOCABULARY, exact=False)
    assert " 0 B saved" in report
    assert "slice" not in report
    assert "rebuilt by the blocks" not in report


@pytest.mark.parametrize("exact", [True, False])
def test_the_smallest_budget_drops_inputs_and_holds(exact, monkeypatch):
    smallest, *_ = offered_sizes(DEEP, exact)
    peaks, report = run_within(smallest, DEEP, exact)
    assert max(peaks) <= smallest
    assert "are rebuilt by the blocks before them" in report
    assert ("run in slices" in report) is not exact
    monkeypatch.setattr("megasel.recompute.capture.calls.starts_segment", lambda *_: True)
    input_bytes = 16 * 128 * 32 * 4
    assert offered_sizes(DEEP, exact)[0] > smallest + 2 * input_bytes


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("changes", [WIDE_VOCABULARY, DEEP])
@pytest.mark.parametrize("room", [1.02, 1.2, 1.7])
def test_the_budget_holds_while_the_lengths_change(changes, room, exact):
    size = int(room * offered_sizes(changes, exact)[0])
    peaks, _ = run_within(size, changes, exact, lengths=(32, 32, 32, 128, 64, 128, 128, 16, 120))
    assert max(peaks) <= size


@pytest.mark.parametrize("name", ["llama", "gpt_neox", "mixtral"])
def test_budgets_just_above_the_smallest_hold_and_spare_the_last_block(name):
    """Experts are rebuilt in two goes, and GPT-NeoX's attention and MLP one after the other."""
    changes = {"num_hidden_layers": 4}
    smallest, *_ = offered_sizes(changes, True, name)
    for room in 1, 1.1, 1.3, 1.6:
        size = int(room * smallest)
        peaks, report = run_within(size, changes, True, name=name)
        assert max(peaks) <= size
        if room > 1:
            assert "rebuilt by the blocks" not in report
    assert "layers.0-3:" not in report


@pytest.mark.parametrize("room", [1, 1.12])
def test_the_budget_holds_with_a_retained_graph_after_a_short_step_that_kept_all(room):
    setup = {"changes": {}, "exact": True, "name": "gpt_neox", "retains_graph": True}
    size = int(room * offered_sizes(**setup)[0])
    peaks, _ = run_within(size, lengths=(128, 128, 80, 128), **setup)
    assert max(peaks) <= size


def deep_stack(kind=Block, between=None):
    torch.manual_seed(0)
    blocks = [kind(lambda _, h: F.dropout(h.tanh(), 0.1)) for _ in range(6)]
    for block in blocks if between else ():
        block.register_forward_hook(between)
    return nn.Sequential(nn.Linear(16, 16), *blocks, nn.Linear(16, 32))


def squares(model):
    return model(torch.randn(40, 16)).square().mean()


def rebuilt_inputs(build, **more):
    """Check the bits of a first step, which drops all that it can, and count its rebuilt inputs."""
    with counting_replays() as replayed:
        both(build, squares, AMPLE, steps=1, **more)
    return replayed["whole block"]


@pytest.mark.quick
def test_rebuilt_inputs_have_the_same_bits(monkeypatch):
    # The segments have three blocks, two, and one.
    assert rebuilt_inputs(deep_stack) == 3
    run = inputs.OutputRecipe.run
    monkeypatch.setattr(inputs.OutputRecipe, "run", lambda *args: [run(*args)[0] * 1.0001])
    with pytest.raises((AssertionError, RuntimeError)):
        rebuilt_inputs(deep_stack)


def test_inputs_are_rebuilt_again_for_a_second_backward_pass():
    def step(model):
        loss = squares(model)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    assert rebuilt_inputs(deep_stack, step=step) >= 6


@pytest.mark.parametrize(
    "between",
    [
        lambda _block, _args, output: output.mul_(2),
        lambda _block, _args, output: output.data.mul_(2) is None or None,
        lambda _block, _args, output: output * 2,
        lambda block, _args, output: block.history.append(output),
    ],
    ids=["changed in place", "changed through data", "replaced", "held"],
)
def test_an_input_stays_unless_it_is_just_the_previous_output(between):
    assert rebuilt_inputs(partial(deep_stack, between=between)) == 0


@pytest.mark.parametrize("count", range(1, 100, 7))
def test_segments_hold_about_the_root_of_twice_the_blocks(count):
    dropped = [0 if inputs.starts_segment(block, count) else 1 for block in range(count)]
    saved = inputs.saved_by_dropping(dropped)
    held = [block + 1 - saved[block] for block in range(count)]
    assert max(held) <= (2 * count) ** 0.5 + 1


def test_modules_outside_of_the_blocks_are_planned_under_a_memory_budget():
    run = both(partial(family, "llama"), family_loss, AMPLE, steps=1)
    assert "model.norm:" in str(run.handle)
    assert "3 blocks" in str(run.handle)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "mixtral", "t5"])
def test_sliced_mlps_change_only_the_order_of_sums(name):
    def run(options):
        return train(family(name).double(), family_loss, options, steps=1)

    sliced = run(AMPLE | {"exact": False})
    # Dropout in an MLP would draw other masks in slices, and experts sort the tokens.
    assert ("run in slices" in str(sliced.handle)) == (name in ("llama", "gemma3_text"))
    # transformers takes the loss, and some norms, in fp32.
    torch.testing.assert_close(sliced.numbers, run(None).numbers, rtol=1e-5, atol=1e-7)


def fsdp_with_a_head_of_its_own(model):
    fully_shard([model.model.norm, model.lm_head])
    return fsdp(model)


def fsdp_that_keeps_weights(model):
    for module in (*model.model.layers, model):
        fully_shard(module, reshard_after_forward=False)
    return model


WRAPPERS = {
    "ddp": partial(DistributedDataParallel, find_unused_parameters=True),
    "fsdp2": fsdp,
    "fsdp2, head of its own": fsdp_with_a_head_of_its_own,
    "fsdp2, keeping weights": fsdp_that_keeps_weights,
}


def check_wrappers():
    dist.init_process_group("gloo")
    matmul.MIN_SLICE_TOKENS = 8
    source.PIECE_ELEMENTS["cpu"] = 512

    def run(wrap, options, has_own_loss):
        def step(model):
            tokens = torch.randint(1000, (2, 48)).roll(dist.get_rank(), 1)[:, dist.get_rank() :]
            output = model(tokens, labels=None if has_own_loss else tokens)
            loss = output.loss
            if has_own_loss:
                loss = F.cross_entropy(output.logits.flatten(0, 1), tokens.flatten())
            loss.backward()
            return loss + output.logits.detach().max()

        model = wrap(family("llama", vocab_size=1000, tie_word_embeddings=False).double())
        trained = train(model, None, options, steps=1, step=step)
        report = str(trained.handle)
        if options:
            trained.handle.remove()
        return trained, report

    for (name, wrap), has_own_loss in product(WRAPPERS.items(), (False, True)):
        plain, _ = run(wrap, None, has_own_loss)
        exact, report = run(wrap, AMPLE, has_own_loss)
        assert exact == plain, name
        assert "hold one copy" in report, name
        frees_weights = name in ("fsdp2", "fsdp2, head of its own")
        assert ("rebuilt by the blocks" in report) != frees_weights, name
        sliced, report = run(wrap, AMPLE | {"exact": False}, has_own_loss)
        torch.testing.assert_close(sliced.numbers, plain.numbers, rtol=1e-5, atol=1e-7)
        assert "a slice at a time" in report, name


def test_ddp_and_fsdp2_on_two_ranks():
    on_ranks(2, check_wrappers)


class Part(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(16, 32), nn.Linear(32, 16), middle
        self.register_buffer("table", torch.randn(64, 32))

    def forward(self, x):
        return self.down(self.middle(self, self.up(x)))


class PassingMode(TransparentMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


TOKENWISE = {
    "gated": lambda _, h: torch.cat([F.silu(h[..., :16]) * h[..., 16:]] * 2, -1),
    "normed": lambda _, h: F.layer_norm(h, [32]) * h.square().mean(-1, keepdim=True),
    "scaled by a row": lambda part, h: h * part.table[0],
}
MIXING = {
    "running sum": lambda _, h: h.cumsum(-2),
    "centred": lambda _, h: h - h.mean(-2, keepdim=True),
    "scaled by all": lambda _, h: h / h.abs().max(),
    "shifted": lambda _, h: torch.cat([h[:, 1:], h[:, :1]], 1),
    "flipped": lambda _, h: h.flip(-2),
    "attention": lambda _, h: (h @ h.mT).softmax(-1) @ h,
    "positions": lambda part, h: h + part.table[: h.size(-2)],
    "normed over tokens": lambda _, h: F.layer_norm(h, h.shape[-2:]),
    "scaled by the length": lambda _, h: h / h.size(-2),
    "dropout": lambda _, h: F.dropout(h),
    "scaled by a tensor of the length": lambda _, h: h * torch.tensor(h.size(-2)).log(),
    "storing": lambda part, h: vars(part).update(stored=h) or h,
    "counting": lambda part, h: h + part.table[0].add_(1),
}


@pytest.mark.parametrize("name", TOKENWISE | MIXING)
def test_only_a_part_that_treats_each_token_alone_runs_in_slices(name):
    def run(is_sliced):
        torch.manual_seed(0)
        block = nn.Sequential(Part((TOKENWISE | MIXING)[name])).double()
        parts = TokenwiseParts(block)
        forward = partial(block, torch.randn(2, 32, 16, dtype=torch.float64))
        with PassingMode():
            return parts.run(forward) if is_sliced else forward(), parts.saved_bytes

    output, saved_bytes = run(is_sliced=True)
    torch.testing.assert_close(output, run(is_sliced=False)[0])
    assert (saved_bytes > 0) == (name in TOKENWISE)


def test_frozen_mlps_run_in_slices_and_so_do_norms_on_long_inputs(monkeypatch):
    def run(options):
        model = family("qwen3").double()
        lengths = {"mlp.up_proj": set(), "self_attn.q_norm": set()}
        for layer in model.model.layers:
            layer.mlp.requires_grad_(False)
        for name, seen in lengths.items():
            module = model.model.layers[0].get_submodule(name)
            module.forward = partial(noting, seen, module.forward)
        return train(model, family_loss, options, steps=1), lengths

    def noting(seen, forward, hidden):
        seen.add(hidden.shape[:-1].numel())
        return forward(hidden)

    plain, whole = run(None)
    assert whole == {"mlp.up_proj": {48}, "self_attn.q_norm": {192}}
    assert run(AMPLE | {"exact": False})[1] == whole | {"mlp.up_proj": {7, 11, 8}}
    monkeypatch.setitem(matmul.MAX_SLICE_TOKENS, "cpu", 4)
    sliced, lengths = run(AMPLE | {"exact": False})
    assert lengths == {"mlp.up_proj": {7, 11, 4}, "self_attn.q_norm": {7, 11, 24}}
    torch.testing.assert_close(sliced.numbers, plain.numbers, rtol=1e-5, atol=1e-7)


def test_a_part_with_a_hook_inside_stays_whole():
    model = family("llama")
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda *_: None)
    assert "run in slices" not in str(train(model, family_loss, AMPLE | {"exact": False}, 1).handle)


def test_slices_hold_no_input_of_their_own():
    model = family("llama")
    megasel.selective_recompute(model, **AMPLE, exact=False)
    storages = []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(
            lambda _, args: storages.append(weakref.ref(args[0].untyped_storage()))
        )
    loss = family_loss(model)
    assert [storage() for storage in storages] == [None] * 3
    loss.backward()


def test_the_cpu_meter_counts_the_scratch_of_a_fused_dropout():
    x = torch.ones(1 << 18, requires_grad=True)
    meter = CpuMeter()
    with closing(MemoryMeter(torch.device("cpu"))) as allocator:
        meter.start(list)
        before = meter.read(may_reset=True).live_bytes
        with allocator.record() as memory:
            torch.native_dropout(x, 0.1, True)[0].sum().backward()
        meter.stop()
    assert memory.peak_bytes <= meter.read(may_reset=True).peak_bytes - before
