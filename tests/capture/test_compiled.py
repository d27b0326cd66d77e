"""Blocks under `torch.compile`: the same bits under every plan, and budgets that hold."""

import itertools
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.nn.parallel import DistributedDataParallel

import megasel
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture import compiled as compiled_blocks
from megasel.recompute.capture.values import RandomState
from megasel.sizes import parse_size
from tests.capture.models import (
    AUTOCAST,
    Block,
    counting_replays,
    family,
    family_loss,
    stack,
    stack_loss,
    train,
)
from tests.capture.plans import forced_plan
from tests.capture.test_head import LENGTH, LOSSES, Model, batch, usual
from tests.ranks import on_ranks

KEEP_ALL = {"activation_budget": 1}


def scalar_kernels():
    """Have Inductor write C++ without vector instructions, which compiles sooner."""
    return inductor_config.patch({"cpp.simdlen": 1})


class PureBlock(Block):
    """A block that does not count its calls, which would have it compiled anew for each."""

    def forward(self, x):
        return x + self.down(F.gelu(self.inner(self, self.up(self.norm(x)))))


class Middle(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def forward(self, hidden):
        return self.linear(hidden.sin())


def dropped(_block, hidden):
    return F.dropout(hidden.tanh(), 0.1)


def pure_stack(inner=dropped):
    return stack(inner, PureBlock)


def compiled_stack(inner=dropped, **options):
    return compile_blocks(pure_stack(inner), **options)


def compile_blocks(model, **options):
    for block in model[1:]:
        block.compile(**options)
    return model


def wrap_blocks(model):
    for index in range(1, len(model)):
        model[index] = torch.compile(model[index])
    return model


def compile_forward_methods(model):
    for block in model[1:]:
        block.forward = torch.compile(block.forward)
    return model


def compile_in_place(model):
    model.compile()
    return model


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with scalar_kernels():
        yield


def check_every_plan(build, new_loss=lambda: stack_loss, **more):
    """Compare budgets and forced plans with keeping all, and return what the smallest replays."""
    expected = train(build(), new_loss(), KEEP_ALL, **more)
    assert expected.replays[-1] == 0
    for options in {"activation_budget": 0.6}, {"memory_budget": "1TiB"}:
        planned = train(build(), new_loss(), options, **more)
        planned.handle.remove()
        assert planned == expected, "a plan changes the bits"
    graph_count = counters["stats"]["unique_graphs"]
    for seed in 0, 1, None:
        with forced_plan(seed), counting_replays() as replayed:
            planned = train(build(), new_loss(), KEEP_ALL, **more)
        assert planned == expected, "a plan changes the bits"
    assert counters["stats"]["unique_graphs"] == graph_count, "a plan has compiled something"
    return replayed


def assert_close(one, other):
    torch.testing.assert_close(one.numbers, other.numbers, rtol=1e-4, atol=1e-6)


def test_every_plan_gives_the_same_bits_with_dropout():
    replayed = check_every_plan(compiled_stack)
    assert {"addmm", "randint", "fused_gt", "fused_mul"} <= set(replayed)


def test_control_other_seeds_in_a_replay_change_the_bits(monkeypatch):
    monkeypatch.setattr(RandomState, "put_in_force", lambda _: None)
    with pytest.raises(AssertionError, match="a plan changes the bits"):
        check_every_plan(compiled_stack)


def test_the_numbers_are_close_to_those_of_the_compiler_alone_with_the_same_masks():
    alone = train(compiled_stack(), stack_loss, steps=1)
    assert_close(train(compiled_stack(), stack_loss, {}, steps=1), alone)


def test_llama_is_close_to_eager_and_has_the_same_bits_under_every_plan():
    def build():
        model = family("llama", attention_dropout=0.0)
        model.gradient_checkpointing_enable()
        return torch.compile(model)

    eager = train(family("llama", attention_dropout=0.0), family_loss, steps=1)
    planned = train(build(), family_loss, {"verify": True}, steps=1)
    assert_close(planned, eager)
    assert re.search(r"mlp\.up_proj .* mm", str(planned.handle))
    assert any("attention" in name for name in check_every_plan(build, lambda: family_loss))


def test_changing_lengths():
    def new_loss():
        lengths = itertools.cycle([40, 24, 33])
        return lambda model: model(torch.randn(next(lengths), 16)).float().square().mean()

    assert check_every_plan(partial(compiled_stack, dynamic=True), new_loss)


def test_a_graph_break_and_a_buffer_that_changes_under_autocast():
    def inner(block, hidden):
        hidden = hidden - block.mean
        block.mean.lerp_(hidden.detach()[0], 0.1)
        return scale_by_sign(hidden)

    @torch.compiler.disable(recursive=False)
    def scale_by_sign(hidden):
        return hidden.sin() * (2 if hidden.sum() > 0 else 3)

    replayed = check_every_plan(partial(compiled_stack, inner), context=AUTOCAST)
    assert {"sin", "addmm", "fused_convert_element_type"} <= set(replayed)
    eager, planned = pure_stack(inner), compiled_stack(inner)
    train(eager, stack_loss, steps=1, context=AUTOCAST)
    train(planned, stack_loss, {}, steps=1, context=AUTOCAST)
    assert planned[1].mean.all()
    torch.testing.assert_close(planned[1].mean, eager[1].mean, rtol=2**-7, atol=2**-10)


def test_a_graph_that_cannot_be_divided_is_one_op(monkeypatch):
    monkeypatch.setattr(compiled_blocks, "can_divide", lambda _: False)
    assert set(check_every_plan(compiled_stack)) == {"CompiledFunction"}


def test_a_second_backward_pass_through_a_retained_graph():
    def step(model):
        loss = stack_loss(model)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    assert check_every_plan(compiled_stack, step=step)


@pytest.mark.parametrize("compiles_first", [False, True])
@pytest.mark.parametrize(
    "compile_model",
    [torch.compile, compile_in_place, compile_blocks, wrap_blocks, compile_forward_methods],
)
def test_every_way_of_compiling_is_planned(compile_model, compiles_first):
    model = pure_stack()
    if compiles_first:
        model = compile_model(model)
        handle = megasel.selective_recompute(model, activation_budget=0.25)
    else:
        handle = megasel.selective_recompute(model, activation_budget=0.25)
        model = compile_model(model)
    assert train(model, stack_loss).replays[-1] > 0
    assert "3 blocks" in str(handle)
    assert "fused_" in str(handle)


def test_a_compiled_model_that_has_run_can_be_planned_and_given_back():
    model = compiled_stack()
    stack_loss(model).backward()
    planned = train(model, stack_loss, {"activation_budget": 0.25})
    assert "fused_" in str(planned.handle)
    planned.handle.remove()
    assert train(model, stack_loss).replays == [0] * 4


def test_blocks_of_a_kind_share_one_graph_and_evaluation_is_compiled_too():
    model = compiled_stack(lambda _, hidden: hidden)
    train(model, stack_loss, {})
    assert counters["stats"]["unique_graphs"] == 1
    eager = pure_stack(lambda _, hidden: hidden)
    eager.load_state_dict(model.state_dict())
    x = torch.randn(40, 16)
    with torch.no_grad():
        torch.testing.assert_close(model(x), eager(x))
    assert counters["stats"]["unique_graphs"] == 2


def test_a_compiled_training_step_gives_the_same_bits_under_every_plan():
    def step(model):
        loss = stack_loss(model)
        loss.backward()
        return loss

    assert check_every_plan(pure_stack, step=torch.compile(step, backend="eager"))


def test_a_compiled_submodule_of_an_eager_block_is_compiled_once():
    def build():
        model = stack(lambda block, hidden: block.middle(hidden))
        for block in model[1:]:
            block.middle = torch.compile(Middle(), backend="aot_eager")
        return model

    assert check_every_plan(build)
    assert counters["stats"]["unique_graphs"] == 1


def test_the_users_backend_is_used():
    graphs = []

    def backend(graph, _examples):
        graphs.append(graph)
        return graph

    planned = train(compiled_stack(backend=backend), stack_loss, {"verify": True})
    assert planned.is_planned
    assert planned == train(pure_stack(), stack_loss)
    assert len(graphs) == 1


def test_the_users_options_reach_inductor():
    graphs = []
    options = {"post_grad_custom_post_pass": graphs.append}
    train(compiled_stack(options=options), stack_loss, {}, steps=1)
    assert len(graphs) > 2


@scalar_kernels()
def peaks_by_the_allocator():
    """Return the plain model's peak, a budget, and the peaks and the report under it."""
    meter = MemoryMeter(torch.device("cpu"))

    def peaks(budget):
        model = compiled_stack(dynamic=True)
        handle = megasel.selective_recompute(model, memory_budget=budget)
        optimizer = torch.optim.AdamW(model.parameters())
        steps = []
        for _ in range(5):
            with meter.record() as memory:
                model(torch.randn(8192, 16)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            steps.append(memory.peak_bytes)
        report = str(handle)
        handle.remove()
        return steps, report

    ample, _ = peaks("1TiB")
    budget = (ample[0] + ample[-1]) // 2
    return ample[-1], budget, *peaks(budget)


@scalar_kernels()
def replays_under_ddp():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return check_every_plan(lambda: torch.compile(DistributedDataParallel(pure_stack())))


def test_every_plan_gives_the_same_bits_under_ddp():
    assert "fused_mul" in on_ranks(1, replays_under_ddp)[0]


def test_a_memory_budget_holds_by_the_allocator():
    plain, budget, peaks, report = on_ranks(1, peaks_by_the_allocator)[0]
    assert max(peaks) <= budget < 0.85 * plain
    assert peaks[-1] > 0.85 * budget
    measured = parse_size(re.search(r"measured peak is (.+), of", report)[1])
    assert measured == pytest.approx(max(peaks), rel=0.01)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("compiled_parts", ["model", "step", "model and loss"])
def test_only_a_loss_that_is_compiled_on_its_own_needs_real_logits(compiled_parts, exact):
    compile_quickly = partial(torch.compile, backend="aot_eager")

    def run(options):
        model = family("llama", vocab_size=1000, attention_dropout=0.0, num_hidden_layers=2)

        def cross_entropy(logits, labels):
            return F.cross_entropy(logits / 2, labels)

        if compiled_parts == "model and loss":
            cross_entropy = compile_quickly(cross_entropy, fullgraph=True)

        def loss_of(model):
            tokens = torch.randint(1000, (4, 64))
            output = model(tokens, labels=tokens)
            return output.loss + cross_entropy(output.logits.flatten(0, 1), tokens.flatten())

        if compiled_parts == "step":
            return train(model, compile_quickly(loss_of), options, steps=1)
        return train(compile_quickly(model), loss_of, options, steps=1)

    planned = run({"memory_budget": "1TiB", "exact": exact})
    stayed_lazy = ("hold one copy" if exact else "a slice at a time") in str(planned.handle)
    assert stayed_lazy == (compiled_parts != "model and loss")
    planned.handle.remove()
    torch.testing.assert_close(planned.numbers, run(None).numbers)


def with_a_graph_break(logits, labels):
    earlier = logits[:, :-1]
    torch._dynamo.graph_break()
    return usual(earlier.contiguous(), labels[:, 1:])


# What eager code does with the logits first, and the loss that is compiled.
COMPILED_LOSSES = {
    "usual": (lambda logits: logits, usual),
    "shifted": (lambda logits: logits, LOSSES["shifted"]),
    "scaled in place": (lambda logits: logits, LOSSES["scaled in place"]),
    "log-probabilities": (lambda logits: logits, LOSSES["log-probabilities"]),
    "given a view": (lambda logits: logits.flatten(0, 1), usual),
    "given a formula": (lambda logits: logits.float() / 2, usual),
    "given chunks": (
        lambda logits: logits.chunk(3),
        lambda chunks, labels: sum(map(usual, chunks, labels)),
    ),
}


def graphs_for_a_compiled_loss(prepare, loss, options, lengths, **compiler_options):
    """Train with the loss compiled on its own, and return the run and the number of graphs."""
    torch.compiler.reset()
    counters.clear()
    loss = torch.compile(loss, **compiler_options)
    remaining = iter(lengths)

    def loss_of(model):
        tokens, labels = batch(next(remaining))
        logits = model(tokens)
        assert (type(logits) is torch.Tensor) == (options is None)
        return loss(prepare(logits), labels)

    run = train(Model(torch.bfloat16), loss_of, options, steps=len(lengths))
    return run, counters["stats"]["unique_graphs"]


def assert_compiles_as_on_plain_logits(prepare, loss, options, lengths, **compiler_options):
    run = partial(graphs_for_a_compiled_loss, prepare, loss, lengths=lengths, **compiler_options)
    plain, plain_graphs = run(None)
    planned, graphs = run(options)
    planned.handle.remove()
    assert graphs == plain_graphs > 0
    torch.testing.assert_close(planned.numbers, plain.numbers, rtol=0, atol=0)


@pytest.mark.parametrize("name", COMPILED_LOSSES)
def test_a_loss_compiled_on_its_own_has_the_graphs_and_bits_of_plain_logits(name):
    lengths = [LENGTH, LENGTH, 50, 57, 64]
    assert_compiles_as_on_plain_logits(
        *COMPILED_LOSSES[name], KEEP_ALL, lengths, backend="aot_eager", fullgraph=True
    )


@pytest.mark.parametrize("name", ["usual", "scaled in place", "given a view"])
@pytest.mark.parametrize("options", [KEEP_ALL, {"memory_budget": "1TiB"}])
def test_inductors_kernels_read_lazy_logits(name, options):
    with scalar_kernels():
        assert_compiles_as_on_plain_logits(
            *COMPILED_LOSSES[name], options, [LENGTH] * 3, fullgraph=True
        )


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_loss_may_break_its_graph(backend):
    assert_compiles_as_on_plain_logits(
        lambda logits: logits, with_a_graph_break, KEEP_ALL, [LENGTH] * 3, backend=backend
    )
