import gc
import weakref
from collections import Counter

import pytest
import torch
from torch import nn

from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import LayerPlan, Plan, uniform_layers
from megasel.rng.tracker import RNGTracker

OPS = ["exp", "sin", "double"]


class Toy:
    """exp saves its output, sin its input, and double nothing."""

    def __init__(self, layers):
        self.manager = RecomputeManager(Plan(tuple(layers), (len(layers),)), RNGTracker(0))
        self.calls, self.outputs = Counter(), {}

    def tape(self, layer=0):
        return self.manager.tape(nn.Module(), layer)

    def __call__(self, x):
        for layer in range(len(self.manager.plan.layers)):
            tape = self.tape(layer)
            for name, function in zip(OPS, (torch.exp, torch.sin, lambda t: t * 0.5), strict=True):
                x = tape.op(name, lambda t, name=name, f=function: self.count(name, f(t)), x)
        return x

    def count(self, name, output):
        self.calls[name] += 1
        self.outputs[name] = weakref.ref(output.untyped_storage())
        return output


def gradient(model, **options):
    x = torch.linspace(-1, 1, 8, requires_grad=True)
    return torch.autograd.grad(model(x).sum(), x, **options)[0]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_only_what_backward_reads_runs_again():
    toy = Toy([LayerPlan.of(["exp", "sin"])])
    assert torch.equal(gradient(toy), gradient(Toy([LayerPlan()])))
    assert toy.calls == {"exp": 2, "sin": 1, "double": 1}


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(("recompute", "is_kept"), [([], True), (["exp"], False)])
def test_reference_counts_alone_free_what_is_dropped_and_what_is_rebuilt(recompute, is_kept):
    toy = Toy([LayerPlan.of(recompute)])
    output = toy(torch.ones(4, requires_grad=True))
    assert (toy.outputs["exp"]() is not None) == is_kept
    output.sum().backward()
    assert toy.outputs["exp"]() is None


@pytest.mark.usefixtures("no_collector")
def test_a_graph_that_never_runs_backward_is_freed():
    toy = Toy([LayerPlan.of(["sin"])])
    toy(torch.ones(4, requires_grad=True))
    assert toy.outputs["exp"]() is None


def test_a_second_backward_pass_reuses_the_rebuilt_tensor():
    toy, x = Toy([LayerPlan.of(["exp"])]), torch.ones(4, requires_grad=True)
    total = toy(x).sum()
    first, second = (torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert toy.calls["exp"] == 2


def test_a_group_deeper_than_the_call_stack():
    deep = Toy(uniform_layers([OPS] * 600, 600))
    assert torch.equal(gradient(deep), gradient(Toy([LayerPlan()] * 600)))
    assert deep.calls["exp"] == 1200


def test_a_view_counts_as_all_that_it_pins():
    toy = Toy([LayerPlan()])
    output = toy.tape().op("part", lambda t: t[:2].sin(), torch.ones(100, requires_grad=True))
    toy.manager.count_kept()
    assert output.requires_grad
    assert toy.manager.activation_bytes == 400


@pytest.mark.parametrize("recompute", [[], ["exp"]])
def test_a_change_in_place_is_noticed(recompute):
    tape = Toy([LayerPlan.of(recompute)]).tape()
    hidden = tape.op("exp", torch.exp, torch.ones(4, requires_grad=True))
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        tape.op("sin", torch.sin, hidden).sum().backward()
