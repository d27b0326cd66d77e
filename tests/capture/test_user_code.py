"""Whatever a block's Python does, and whatever changes before backward, the bits stay the same."""

import random
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize
from torch.nn.attention import SDPBackend, sdpa_kernel

import megasel
from megasel.recompute.capture import meter, recorder, storages, values
from megasel.recompute.capture.levels import TradeoffCurve
from megasel.recompute.capture.values import Rebuilder
from megasel.torch_private import KernelSettings
from tests.capture.models import AUTOCAST, Block, counting_replays, family, stack, stack_loss, train
from tests.capture.plans import differs, recomputed


def with_interlude(interlude, loss_of=stack_loss):
    """Return a training step that calls `interlude(model)` between forward and backward."""

    def step(model):
        loss = loss_of(model)
        interlude(model)
        loss.backward()
        return loss

    return step


def loss_of_any_length(model):
    return model(torch.randn(torch.randint(20, 70, ()), 16)).square().mean()


def test_control_the_check_fails_if_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(TradeoffCurve, "level_within", lambda *_: 0)
    with pytest.raises(AssertionError, match="nothing was recomputed"):
        recomputed(stack)


# Blocks whose ops depend on their data.


class Experts(Block):
    """Each row goes to one of eight experts, and an expert without rows is skipped."""

    def __init__(self, _inner):
        super().__init__(Experts.mix)
        self.router = nn.Linear(64, 8)
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))

    def mix(self, h):
        shares, choices = self.router(h).softmax(1).max(1)
        mixed = torch.zeros_like(h)
        for choice in choices.unique().tolist():
            (rows,) = torch.where(choices == choice)
            mixed.index_add_(0, rows, self.experts[choice](h[rows]).tanh() * shares[rows, None])
        return mixed


def branch_on_a_number(_, h):
    mean = h.mean().item()
    return (h * mean).tanh() if int(mean * 1e4) % 2 else (h - mean).sigmoid().square()


def unpadded(_, h):
    rows = (h[:, 0] > 0).nonzero().flatten()
    return h.new_zeros(h.shape).index_copy(0, rows, h[rows].tanh())


def masked(_, h):
    is_large = h > 0.3
    return h.masked_scatter(is_large, h[is_large].tanh())


def until_small(_, h):
    while h.abs().max() > 0.2:
        h = 0.8 * h.tanh()
    return h


@pytest.mark.parametrize("inner", [branch_on_a_number, unpadded, masked, until_small])
def test_ops_that_depend_on_the_data(inner):
    replayed = recomputed(partial(stack, inner), loss_of_any_length, steps=6)
    assert replayed["gelu"] == 3
    assert not replayed.keys() & {"nonzero", "_local_scalar_dense"}, "these wait for the device"


def test_experts_in_a_python_loop():
    replayed = recomputed(partial(stack, kind=Experts), loss_of_any_length, steps=5)
    assert replayed["index_add_"] > 3


def recurrence(_, h):
    state, states = torch.zeros(64), []
    for row in h:
        states.append(state := (0.5 * state + row).tanh() * row.sigmoid())
    return torch.stack(states)


def test_a_loop_of_changing_length_with_thousands_of_ops():
    def loss_of(model):
        length = (30, 7, 250, 400)[model[1].calls]
        return model(torch.randn(length, 16)).square().mean()

    replayed = recomputed(lambda: stack(recurrence)[:3], loss_of, random_plans=0, steps=4)
    assert replayed["tanh"] == 2 * 400


def test_control_without_the_writes_of_the_experts_it_differs(monkeypatch):
    monkeypatch.setattr(recorder.Recorder, "_before_writing", lambda *_: [])
    with differs():
        recomputed(partial(stack, kind=Experts))


# Hooks.


def loss_under_temporary_hooks(model):
    hooks = [block.up.register_forward_hook(lambda _m, _x, h: h.sin() * 3) for block in model[1:]]
    loss = stack_loss(model)
    for hook in hooks:
        hook.remove()
    return loss


def loss_with_collected_terms(model):
    terms = []

    def collect(_module, _inputs, h):
        terms.append(h.softmax(1).square().mean())

    hooks = [block.up.register_forward_hook(collect) for block in model[1:]]
    loss = stack_loss(model)
    for hook in hooks:
        hook.remove()
    assert len(terms) == 3
    return loss + sum(terms)


def test_hooks_that_are_removed_before_backward():
    assert recomputed(stack, loss_under_temporary_hooks)["sin"] == 3


def test_hooks_that_collect_an_auxiliary_loss():
    assert recomputed(stack, loss_with_collected_terms)["_softmax"] == 3


def test_a_hook_that_changes_what_it_collected():
    def loss_of(model):
        collected = []
        with model[2].up.register_forward_hook(lambda _m, _x, h: collected.append(h.detach())):
            loss = stack_loss(model)
        collected[0].zero_()
        return loss

    assert recomputed(stack, loss_of)["tanh"] == 3


def events_that_hooks_see(prepare):
    events, model = [], stack()

    def note(kind, name, *_):
        events.append((kind, name))

    for name, module in [*model.named_modules()][2:]:
        module.register_forward_pre_hook(partial(note, "before", name))
        module.register_forward_hook(partial(note, "after", name))
        module.register_full_backward_hook(partial(note, "backward", name))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_hook(partial(note, "gradient", name))
    prepare(model)
    for _ in range(3):
        stack_loss(model).backward()
    return events


def test_hooks_see_the_same_calls_in_the_same_order():
    plain = events_that_hooks_see(lambda _: None)
    with counting_replays() as replayed:
        assert events_that_hooks_see(megasel.selective_recompute) == plain
    assert replayed


def test_control_under_torchs_checkpointing_hooks_see_more_calls():
    def checkpoint(model):
        for block in model[1:]:
            wrapper = torch.utils.checkpoint.checkpoint
            block.forward = partial(wrapper, block.forward, use_reentrant=False)

    assert len(events_that_hooks_see(checkpoint)) > len(events_that_hooks_see(lambda _: None))


# Settings that are in force only during the forward pass.


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def tunable(_, h):
    """Attention, a convolution and a factory function, each of which some setting changes."""
    heads = h.view(1, -1, 4, 16).transpose(1, 2)
    h = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(h.shape)
    image = F.conv2d(h.view(-1, 16, 2, 2), torch.randn(16, 16, 3, 3).to(h.dtype), padding=1)
    return (image.flatten(1) * torch.linspace(0.1, 0.7, 64)).to(h.dtype).tanh()


def by_position(_, h):
    """Dividing integers gives the default dtype."""
    return (h * (torch.arange(64) / 63)).to(h.dtype)


CONTEXTS = {
    "sdpa_kernel": partial(sdpa_kernel, SDPBackend.MATH),
    "autocast": AUTOCAST,
    "default dtype": partial(
        setting, torch.get_default_dtype, torch.set_default_dtype, torch.float64
    ),
    "matmul precision": partial(
        setting, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "mkldnn off": partial(
        setting,
        lambda: torch.backends.mkldnn.enabled,
        partial(setattr, torch.backends.mkldnn, "enabled"),
        False,
    ),
}


def float_loss(model):
    return model(torch.randn(40, 16, dtype=torch.float32)).float().square().mean()


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_context_that_is_left_before_backward(name):
    replayed = recomputed(partial(stack, tunable), float_loss, context=CONTEXTS[name])
    assert replayed["convolution"] == replayed["linspace"] == 3


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_context_that_is_entered_only_for_backward(name):
    def step(model):
        loss = float_loss(model)
        with CONTEXTS[name]():
            settings = KernelSettings.current()
            loss.backward()
            assert KernelSettings.current() == settings
        return loss

    assert recomputed(partial(stack, tunable), step=step)["convolution"] == 3


def test_integers_that_were_promoted_to_another_default_dtype():
    context = partial(setting, torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16)
    assert recomputed(partial(stack, by_position), float_loss, context=context)["div"] == 3


@pytest.mark.parametrize("name", ["default dtype", "mkldnn off"])
def test_control_a_replay_under_the_settings_of_backward_differs(monkeypatch, name):
    monkeypatch.setattr(KernelSettings, "put_in_force", lambda _: None)
    with pytest.raises((AssertionError, RuntimeError), match=r"differs|out of bounds|dtype"):
        recomputed(partial(stack, tunable), float_loss, context=CONTEXTS[name])


# Adapters and quantization.


def with_two_adapters():
    config = partial(peft.LoraConfig, target_modules=["up", "down"], init_lora_weights=False)
    model = peft.get_peft_model(stack(), config(lora_dropout=0.1))
    model.add_adapter("other", config(r=4))
    return model


def switch_adapter(model):
    other = "other" if model.active_adapter == "default" else "default"
    model.set_adapter(other)
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)


def test_an_adapter_that_is_switched_before_backward():
    def build():
        switch_adapter(model := with_two_adapters())
        return model

    assert recomputed(build, step=with_interlude(switch_adapter))["gelu"] >= 3


def test_a_reference_pass_with_the_adapters_disabled():
    def reference_pass(model):
        with torch.no_grad(), model.disable_adapter():
            stack_loss(model.base_model)

    assert recomputed(with_two_adapters, step=with_interlude(reference_pass))["gelu"] == 3


def test_adapters_that_are_disabled_during_backward():
    def step(model):
        loss = stack_loss(model)
        layers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
        for layer in layers:
            layer.enable_adapters(False)
            layer.lora_A.requires_grad_()
        loss.backward()
        for layer in layers:
            layer.enable_adapters(True)
        return loss

    assert recomputed(with_two_adapters, step=step)["gelu"] == 3


def test_activated_lora():
    """peft passes each row's offset by hooks, which it removes when the forward pass ends."""

    def build():
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2], init_lora_weights=False
        )
        return peft.get_peft_model(family("llama"), config)

    def loss_of(model):
        tokens = torch.randint(3, 96, (2, 20))
        for row, start in zip(tokens, torch.randint(2, 15, (2,)), strict=True):
            row[start : start + 2] = torch.tensor([1, 2])
        return model(input_ids=tokens, labels=tokens).loss

    assert recomputed(build, loss_of, random_plans=1)["silu"] == 3


def quantized(kind):
    model = stack(lambda block, h: block.quantizer(h).tanh())
    for block in model[1:]:
        block.quantizer = kind()
    return model


@pytest.mark.parametrize("kind", [FakeQuantize, FusedMovingAvgObsFakeQuantize])
@pytest.mark.parametrize("passes", [1, 2])
def test_quantization_aware_training(kind, passes):
    """The observers move once in each pass, and a replay rounds with the scale that it had."""

    def loss_of(model):
        return sum(stack_loss(model) for _ in range(passes))

    replayed = recomputed(partial(quantized, kind), loss_of)
    assert any("fake_quant" in name or "fq" in name for name in replayed)


# State that changes between forward and backward.


def shifted(block, h):
    return (h - block.mean).tanh()


CHANGES = {
    "replaced": lambda block: setattr(block, "mean", block.mean + 0.3),
    "changed in place": lambda block: block.mean.add_(0.3),
    "changed through data": lambda block: block.mean.data.add_(0.3),
    "given other data": lambda block: setattr(block.mean, "data", block.mean + 0.3),
    "changed by NumPy": lambda block: np.add.at(block.mean.numpy(), ..., 0.3),
}


def changing_each_block(change):
    return with_interlude(lambda model: [change(block) for block in model[1:]])


@pytest.mark.parametrize("how", CHANGES)
def test_a_buffer_that_changes_before_backward(how):
    assert recomputed(partial(stack, shifted), step=changing_each_block(CHANGES[how]))["sub"] == 3


@pytest.mark.parametrize("how", CHANGES)
def test_a_buffer_that_the_block_changes_after_reading_it(how):
    def inner(block, h):
        h = shifted(block, h)
        CHANGES[how](block)
        return shifted(block, h)

    assert recomputed(partial(stack, inner))["gelu"] == 3


def with_large_buffers(inner=lambda block, h: (h - block.mean[: len(h)]).tanh()):
    model = stack(inner)
    for block in model[1:]:
        block.mean = torch.zeros(storages.SMALL_STATE_BYTES // 64, 64)
    return model


def is_exact_or_refused(build, step):
    try:
        recomputed(build, step=step)
    except RuntimeError as error:
        return str(error).startswith("megasel: ")
    return True


@pytest.mark.parametrize("how", CHANGES)
def test_a_buffer_too_large_to_copy_that_changes_before_backward(how):
    assert is_exact_or_refused(with_large_buffers, changing_each_block(CHANGES[how]))


@pytest.mark.parametrize("how", CHANGES)
def test_a_buffer_too_large_to_copy_that_the_block_changes_after_reading_it(how):
    def inner(block, h):
        h = (h - block.mean[: len(h)]).tanh()
        CHANGES[how](block)
        return h

    build = partial(with_large_buffers, inner)
    if how == "changed by NumPy":
        with pytest.raises(RuntimeError, match="was changed before backward"):
            recomputed(build)
    else:
        assert recomputed(build)["gelu"] == 3


@pytest.mark.parametrize("through_data", [False, True])
def test_a_bias_that_changes_before_backward(through_data):
    """The plain model's backward pass does not read a linear layer's bias, but a replay does."""

    def change(block):
        (block.up.bias.data if through_data else block.up.bias.detach()).add_(0.3)

    assert is_exact_or_refused(stack, changing_each_block(change))


def test_control_without_a_copy_of_a_buffer_it_differs(monkeypatch):
    monkeypatch.setattr(values, "copy_of_storage", lambda tensor: tensor.data)
    with differs():
        recomputed(partial(stack, shifted), step=changing_each_block(CHANGES["changed in place"]))


def rounded_through_data(_, h):
    """A straight-through estimator: the values are swapped, and the graph stays."""
    h = h * 4
    h.data = h.data.round()
    return h.tanh()


def saved_output_swapped(_, h):
    h = h.tanh()
    h.data = h.data.sign()
    return h.sin()


def saved_input_swapped(_, h):
    waves = h.sin()
    h.data = h.data * 2
    return waves + h.cos()


def weight_binarized_for_a_while(block, h):
    weight = block.up.weight
    precise, weight.data = weight.data, weight.data.sign()
    h = h + F.linear(h[:, :16], weight).tanh()
    weight.data = precise
    return h


@pytest.mark.parametrize(
    "inner",
    [rounded_through_data, saved_output_swapped, saved_input_swapped, weight_binarized_for_a_while],
)
def test_assignments_to_data(inner):
    assert recomputed(partial(stack, inner))["gelu"] == 3


def test_weights_that_get_other_data_before_backward():
    def swap(block):
        for weight in block.parameters():
            weight.data = weight.data * 0.9

    assert recomputed(stack, step=changing_each_block(swap))["addmm"] == 3


# Rarer corners of autograd and of the operators.


def force_from_an_energy(_, h, create_graph=True):
    energy = (h.sin() * h.roll(1, 1)).sum()
    (force,) = torch.autograd.grad(energy, h, create_graph=create_graph)
    return (h - force).tanh()


def sparse_neighbours(_, h):
    edges = torch.randint(len(h), (2, 100))
    size = len(h), len(h)
    graph = torch.sparse_coo_tensor(edges, h[edges[0], 0].sigmoid(), size, check_invariants=True)
    return torch.sparse.mm(graph, h.tanh())


def sparse_constant(_, h):
    return (torch.eye(len(h)).roll(1, 0).to_sparse_csr() @ h.sin()).tanh()


RARE = {
    "a gradient with a graph": force_from_an_energy,
    "a gradient without a graph": partial(force_from_an_energy, create_graph=False),
    "a sparse tensor that trains": sparse_neighbours,
    "a sparse constant": sparse_constant,
    "rrelu": lambda _, h: F.rrelu(h, training=True).sin(),
    "rrelu in place": lambda _, h: F.rrelu(h, training=True, inplace=True).sin(),
    "out=": lambda _, h: h * torch.cumsum(h.detach(), 1, out=torch.empty(0)).sin(),
}


@pytest.mark.parametrize("name", RARE)
def test_rare_operations(name):
    assert recomputed(partial(stack, RARE[name]))["gelu"] == 3


def products(_, h):
    factors = 1 + h.tanh() / 8
    return factors.cumprod(1) * factors.prod(1, keepdim=True)


def products_under_a_memory_budget():
    def loss_of(model):
        return products(None, model(torch.randn(40, 16))).mean()

    plain = train(stack(products), loss_of)
    with counting_replays() as replayed:
        planned = train(stack(products), loss_of, {"memory_budget": "64GiB"})
    planned.handle.remove()
    assert replayed["cumprod"], "the first step keeps the least"
    return plain, planned


def test_products_under_the_dispatch_mode_that_measures_the_cpus_memory():
    plain, planned = products_under_a_memory_budget()
    assert planned == plain


def test_control_products_differ_if_that_mode_stays_on_for_their_backward(monkeypatch):
    monkeypatch.setattr(meter, "MODE_SENSITIVE_OPERATORS", ())
    plain, planned = products_under_a_memory_budget()
    assert planned != plain


# Random streams.

OUTSIDE = torch.Generator()
NOISES = {
    "a generator from outside": lambda h: torch.rand(h.shape, generator=OUTSIDE),
    "a generator, in place": lambda h: torch.empty_like(h).uniform_(generator=OUTSIDE),
    "a generator seeded by Python": lambda h: torch.rand(
        h.shape, generator=torch.Generator().manual_seed(random.getrandbits(32))
    ),
    "Python's random": lambda _: random.random(),
    "NumPy's random": lambda h: torch.tensor(np.random.rand(*h.shape), dtype=h.dtype),
}


def noisy(noise):
    OUTSIDE.manual_seed(2)
    random.seed(2)
    return stack(lambda _, h: (h * noise(h)).tanh())


def step_that_draws_around_backward(model):
    """Returns the loss, and numbers from each stream before and after backward."""

    def draw():
        return [torch.rand((), generator=OUTSIDE).item(), random.random(), np.random.rand()]

    loss, before = stack_loss(model), draw()
    loss.backward()
    return torch.tensor([loss.item(), *before, *draw()], dtype=torch.float64)


@pytest.mark.parametrize("name", NOISES)
def test_random_streams(name):
    replayed = recomputed(partial(noisy, NOISES[name]), step=step_that_draws_around_backward)
    assert replayed["mul"] == 3
    assert bool(replayed.keys() & {"rand", "uniform_"}) == ("generator" in name)


def test_control_a_replay_that_only_rewinds_the_default_generator_differs(monkeypatch):
    monkeypatch.setattr(recorder, "_generators_of", lambda *_: [torch.default_generator])
    with differs():
        recomputed(partial(noisy, NOISES["a generator from outside"]))


# Memory under retain_graph, and exceptions.


def rebuilt_storages_alive(monkeypatch):
    """For each of two backward passes with `retain_graph`: the most at a time, and at its end."""
    rebuilt, counts, read = weakref.WeakSet(), [], Rebuilder.read

    def noting(rebuilder, value):
        tensor = read(rebuilder, value)
        if value.is_rebuilt:
            rebuilt.add(tensor.untyped_storage())
        counts.append(len(rebuilt))
        return tensor

    monkeypatch.setattr(Rebuilder, "read", noting)
    megasel.selective_recompute(model := stack())
    loss, results = stack_loss(model), []
    for _ in range(2):
        counts.clear()
        loss.backward(retain_graph=True)
        results.append((max(counts), len(rebuilt)))
    return results


def test_retain_graph_holds_one_blocks_rebuilt_tensors_at_a_time(monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rebuilder, "drop_again", lambda _: None)
        (_, of_three_blocks), _ = rebuilt_storages_alive(patch)
    assert of_three_blocks > 0, "the control, in which nothing is dropped again"
    assert rebuilt_storages_alive(monkeypatch) == [(of_three_blocks / 3, 0)] * 2


@pytest.mark.parametrize("failing_call", [1, 2, 3])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_exception_in_a_block_and_then_a_normal_step(failing_call, error):
    def inner(block, h):
        h = F.dropout(h.tanh(), 0.1)
        if block.is_fragile and block.calls == failing_call:
            raise error
        return h

    def build():
        model = stack(inner)
        for position, block in enumerate(model[1:]):
            block.is_fragile = position == 1
        return model

    def loss_of(model):
        is_due = model[2].calls + 1 == failing_call
        with pytest.raises(error) if is_due else nullcontext():
            loss = stack_loss(model)
        return stack_loss(model) if is_due else loss

    assert recomputed(build, loss_of, random_plans=1, steps=4)["tanh"] == 3


def test_an_operator_that_fails_within_a_block_which_goes_on():
    def inner(_, h):
        h = h.tanh() * 2
        with pytest.raises(RuntimeError, match="must match"):
            h.detach().add_(torch.ones(7))
        return h.sin()

    assert recomputed(partial(stack, inner))["gelu"] == 3
