"""Loss, gradients, buffers and the generator's state have the plain model's bits."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megasel.recompute.capture import values
from megasel.recompute.capture.values import RandomState
from tests.capture.models import (
    AUTOCAST,
    FAMILIES,
    Block,
    both,
    family,
    family_loss,
    stack,
    stack_loss,
    train,
)
from tests.capture.plans import plan_at_random


@pytest.mark.parametrize("name", FAMILIES)
def test_families_of_transformers(name):
    assert both(partial(family, name), family_loss).is_planned


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_under_autocast(name):
    assert both(partial(family, name), family_loss, context=AUTOCAST).is_planned


def test_with_a_key_value_cache_among_the_arguments():
    assert both(partial(family, "llama", use_cache=True), family_loss).is_planned


def in_place(_, h):
    early = h * 2
    h = h.relu_().clone()
    h[:, :8].mul_(3)
    h += early.sin()
    return F.dropout(h.clone(), 0.2, inplace=True)


def running_mean(block, h):
    with torch.no_grad():
        block.mean.lerp_(h.float().mean(0), 0.1)
    return (h - block.mean).tanh()


def hidden_state(block, h):
    """Moving averages that are no buffer, or that autograd does not see change."""
    if not hasattr(block, "average"):
        block.average = torch.zeros(64)
    for average in (block.average, block.mean, block.frozen):
        average.data.lerp_(h.detach().float().mean(0), 0.1)
    return (h - block.average + block.mean - block.frozen).tanh()


def other_types(_, h):
    turned = torch.view_as_complex(h.float().view(len(h), -1, 2))
    return torch.view_as_real(turned * turned.conj().exp()).flatten(1).to(h.dtype)


def lazy_table(block, h):
    if not hasattr(block, "table"):
        block.table = torch.arange(64.0).cos()
    return (h * block.table).tanh()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(doubled := 2 * x)
        return doubled * x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


INNERS = {
    "in place": in_place,
    "a buffer": running_mean,
    "hidden state": hidden_state,
    "NumPy's generator": lambda _, h: (h * torch.from_numpy(np.random.rand(64)).to(h.dtype)).tanh(),
    "complex views": other_types,
    "a cache built on first use": lazy_table,
    "several outputs": lambda _, h: h.sort(1).values * h.max(1, keepdim=True).values,
    "noise": lambda _, h: (h * torch.randn_like(h) + torch.rand(64)).tanh(),
    "its own generator": lambda b, h: (h * torch.rand(h.shape, generator=b.generator)).tanh(),
    "a custom function": lambda _, h: Square.apply(h.tanh()),
    "an index": lambda _, h: h[torch.randperm(len(h))].tanh(),
}


@pytest.mark.parametrize("inner", INNERS)
def test_any_plan_of_an_awkward_block(monkeypatch, inner):
    runs = []
    for seed in range(6):
        plan_at_random(monkeypatch, seed)
        context = {"context": AUTOCAST} if seed % 2 else {}
        runs.append(both(partial(stack, INNERS[inner]), stack_loss, steps=3, **context))
    # The levels depend on measured times, so any one draw may happen to drop nothing.
    assert sum(run.is_planned for run in runs) >= 4


@pytest.mark.parametrize("name", ["resnet", "gpt2"])
def test_any_plan_of_a_real_block(monkeypatch, name):
    for seed in range(4):
        plan_at_random(monkeypatch, seed)
        assert both(partial(family, name), family_loss, steps=3).is_planned, seed


def test_a_blocks_own_attributes_change_once_per_call():
    model = stack()
    assert train(model, stack_loss, {}).is_planned
    assert (model[1].calls, model[1].history) == (4, [40] * 4)


class ChangesItsInput(Block):
    def forward(self, x):
        return super().forward(x.mul_(1.5))


@pytest.mark.quick
def test_a_block_that_changes_its_input():
    assert both(partial(stack, kind=ChangesItsInput), stack_loss).is_planned


def test_torchs_own_encoder():
    def build():
        torch.manual_seed(0)
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 2)

    assert both(build, lambda model: model(torch.randn(2, 20, 16)).square().mean()).is_planned


@pytest.mark.parametrize("context", [torch.enable_grad, AUTOCAST])
def test_blocks_that_are_called_twice(context):
    def twice(model):
        return model[1:](model(torch.randn(40, 16))).float().square().mean()

    assert both(stack, twice, context=context).is_planned


def test_a_block_with_state_that_is_called_twice(monkeypatch):
    def twice(model):
        return stack_loss(model) + stack_loss(model)

    runs = []
    for seed in range(4):
        plan_at_random(monkeypatch, seed)
        runs.append(both(partial(stack, hidden_state), twice, steps=3))
    assert sum(run.is_planned for run in runs) >= 3


def test_what_hooks_collect_is_collected_once():
    def loss_of(model):
        model.set_attn_implementation("eager")
        tokens = torch.randint(3, 96, (2, 12))
        output = model(tokens, labels=tokens, output_attentions=True, output_router_logits=True)
        assert len(output.attentions) == len(output.router_logits) == 3
        return output.loss + output.attentions[0].square().mean()

    assert both(partial(family, "mixtral"), loss_of, steps=2).is_planned


def test_weights_that_functional_call_swaps_in():
    def loss_of(model):
        halved = {name: weight / 2 for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, halved, torch.randn(40, 16)).square().mean()

    assert both(stack, loss_of).is_planned


@pytest.mark.quick
def test_retain_graph_and_a_gradient_penalty():
    def step(model):
        loss = stack_loss(model)
        (gradient,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
        loss.backward(retain_graph=True)
        (loss + gradient.square().sum()).backward()
        return loss

    assert both(stack, None, step=step).is_planned


def test_backward_inside_autocast():
    def precise(_, h):
        with torch.autocast("cpu", enabled=False):
            return (h.float() @ torch.eye(64).mul(1.001)).tanh()

    @AUTOCAST()
    def step(model):
        (loss := stack_loss(model)).backward()
        return loss

    assert both(partial(stack, precise), None, {"activation_budget": 0.1}, step=step).is_planned


@pytest.mark.quick
def test_control_a_replay_with_other_random_numbers_differs_and_verify_names_it(monkeypatch):
    monkeypatch.setattr(RandomState, "put_in_force", lambda _: None)
    tight = {"activation_budget": 0.1}
    assert train(stack(), stack_loss, tight) != train(stack(), stack_loss)
    with pytest.raises(RuntimeError, match="in block 3 gave a different result"):
        train(stack(), stack_loss, tight | {"verify": True})


def test_control_without_a_copy_before_a_write_it_differs(monkeypatch):
    monkeypatch.setattr(values, "copy_of_storage", torch.Tensor.detach)
    plan_at_random(monkeypatch, seed=0)
    assert train(family("resnet"), family_loss, {}) != train(family("resnet"), family_loss)
