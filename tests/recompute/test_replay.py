"""The form of a dropped tensor that both front ends share: views, replay order and lifetimes."""

import gc
import weakref

import pytest
import torch
from torch import nn

import megasel
from megasel.recompute.capture.operators import Operator
from megasel.recompute.capture.values import Op, Value
from megasel.recompute.replay import View, recipes_to_replay
from megasel.recompute.store import ActivationStore, DroppedView, OpId

pytestmark = pytest.mark.quick

VIEWS = {
    "the whole": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.t(),
    "the first rows": lambda tensor: tensor[:2],
    "the last rows": lambda tensor: tensor[2:],
    "another dtype": lambda tensor: tensor.view(torch.int16)[1:],
    "another dtype of the same size": lambda tensor: tensor.view(torch.int32),
}


@pytest.mark.parametrize("wanted", VIEWS)
@pytest.mark.parametrize("held", VIEWS)
def test_a_view_is_found_within_any_tensor_of_a_rebuilt_storage(wanted, held):
    original = torch.arange(16.0).view(4, 4)
    expected = VIEWS[wanted](original)
    found = View(None, expected).within(VIEWS[held](original.clone()))
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert torch.equal(found, expected)


def dropped_op(store, name, function, *inputs):
    """Run an op and drop its output, as the planned tape does."""
    recipe = store.new_recipe(OpId(0, name), function, inputs)
    output = function(*inputs)
    store.dropped[output.untyped_storage()] = store.drop(output, recipe, 0)
    return output


def test_each_missing_op_is_replayed_once_and_in_the_order_of_the_forward_pass():
    store = ActivationStore()
    stem = dropped_op(store, "stem", torch.exp, torch.ones(4))
    left = dropped_op(store, "left", torch.sin, stem)
    dropped_op(store, "unread", torch.tanh, stem)
    right = dropped_op(store, "right", torch.cos, stem)
    joined = dropped_op(store, "join", torch.sub, right, left)
    value = store.dropped[joined.untyped_storage()]

    def missing_ops():
        return [recipe.op.name for recipe in recipes_to_replay(value)]

    assert missing_ops() == ["stem", "left", "right", "join"]
    store.dropped[left.untyped_storage()].get()
    assert missing_ops() == ["right", "join"]
    assert torch.equal(value.get(), joined)


def test_a_replay_leaves_alone_the_results_that_are_held_or_no_longer_awaited():
    store = ActivationStore()
    recipe = store.new_recipe(OpId(0, "op"), torch.exp, [])
    tensors = [torch.ones(1) for _ in range(3)]
    store.drop(tensors[0], recipe, 0)
    held = store.drop(tensors[1], recipe, 1)
    held.tensor = original = torch.ones(1)
    awaited = store.drop(tensors[2], recipe, 2)
    assert recipe.fill_results(tensors) == [awaited]
    assert awaited.tensor is tensors[2]
    assert held.tensor is original


class LiveOutputs:
    """An op that saves nothing, and notes how many of its outputs are alive whenever it starts."""

    def __init__(self):
        self.storages = weakref.WeakSet()
        self.counts = []

    def __call__(self, tensor):
        self.counts.append(len(self.storages))
        output = tensor + 1
        self.storages.add(output.untyped_storage())
        return output


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_the_trainer_frees_each_link_of_a_chain_before_it_replays_the_next_but_one():
    store = ActivationStore()
    step = LiveOutputs()
    hidden = torch.ones(4)
    for number in range(5):
        hidden = dropped_op(store, f"step {number}", step, hidden)
    value = store.dropped[hidden.untyped_storage()]
    del hidden
    step.counts.clear()
    assert value.get().tolist() == [6] * 4
    assert step.counts == [0, 1, 1, 1, 1]


class Chain(nn.Module):
    """Only its last op saves a tensor, which is eight times as large as the block's input."""

    def forward(self, hidden):
        hidden = hidden.repeat(8)
        for _ in range(4):
            hidden = hidden + 1
        return hidden.sin()


@pytest.mark.usefixtures("no_collector")
def test_a_captured_block_frees_each_link_of_a_chain_before_it_replays_the_next_but_one(
    monkeypatch,
):
    storages = weakref.WeakSet()
    counts = []
    run = Op.run

    def counting_run(op, bases):
        counts.append(len(storages))
        results = run(op, bases)
        storages.add(results[0].untyped_storage())
        return results

    monkeypatch.setattr(Op, "run", counting_run)
    block = Chain()
    megasel.selective_recompute(block, blocks=Chain)
    block(torch.ones(64, requires_grad=True)).sum().backward()
    assert counts == [0, 1, 1, 1, 1]


def test_the_objects_that_are_made_for_every_op_have_no_dict():
    store = ActivationStore()
    tensor = torch.ones(1)
    recipe = store.new_recipe(OpId(0, "op"), torch.exp, [tensor])
    dropped = store.drop(tensor, recipe, 0)
    op = Op(0, Operator("exp"), 0, torch.exp)
    value = Value(tensor.untyped_storage(), 4, tensor, op)
    for each in (recipe, dropped, DroppedView(dropped, tensor), op, value, View(value, tensor)):
        assert not hasattr(each, "__dict__"), type(each)
