"""The tape and the store, on a few pointwise ops: what runs again, and what is freed when."""

import gc
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from megasel.errors import UserError
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import Choice, LayerPlan, Plan, uniform_layers
from megasel.recompute.store import rebuild
from megasel.rng.tracker import RNGTracker

pytestmark = pytest.mark.quick

ONE_RANK = SimpleNamespace(gather=lambda value: [value])
OPS = ["exp", "sin", "double"]


class Toy:
    """exp saves its output, sin its input, and double nothing."""

    def __init__(self, layers, verify=False):
        self.manager = RecomputeManager(Plan(tuple(layers), (len(layers),)), RNGTracker(0), verify)
        self.calls = Counter()
        self.outputs = {}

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


def test_an_internal_tensor_that_its_op_changes_after_saving_it_is_noticed():
    def overwrites(x):
        inner = x.exp()
        return inner.add_(1) * 2

    tape = Toy([LayerPlan.of(["op"])]).tape()
    with pytest.raises(RuntimeError, match=r"layer 0, op op: .* changed in place"):
        tape.op("op", overwrites, torch.ones(4, requires_grad=True))


def test_weights_do_not_count_as_kept():
    toy = Toy([LayerPlan()])
    linear = nn.Linear(25, 25)
    output = toy.manager.tape(linear, 0).op("linear", linear, torch.ones(1, 25, requires_grad=True))
    toy.manager.count_kept()
    assert output.requires_grad
    assert toy.manager.activation_bytes == 100


def through_two_outputs(toy, x):
    """The op saves its input, an inner tensor and its first output. Later ops save both."""

    def pair(x):
        return toy.count("first", x.sin().sin().exp()), toy.count("second", x * 3)

    tape = toy.tape()
    first, second = tape.op("pair", pair, x)
    return tape.op("join", torch.mul, tape.op("cos", torch.cos, first), second)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    ("choice", "runs", "kept_tensors"),
    [(Choice.KEEP, 1, 5), (Choice.RECOMPUTE, 2, 2), (Choice.RECOMPUTE_OUTPUT, 2, 3)],
)
def test_two_outputs_are_dropped_together_and_rebuilt_by_one_replay(choice, runs, kept_tensors):
    toy = Toy([LayerPlan({"pair": choice})])
    x = torch.linspace(-1, 1, 8, requires_grad=True)
    output = through_two_outputs(toy, x)
    toy.manager.count_kept()
    assert toy.manager.activation_bytes == kept_tensors * x.nbytes
    for name in ("first", "second"):
        assert (toy.outputs[name]() is not None) == (choice is Choice.KEEP)

    output.sum().backward()
    (expected,) = torch.autograd.grad((x.sin().sin().exp().cos() * (x * 3)).sum(), x)
    assert torch.equal(x.grad, expected)
    assert toy.calls == {"first": runs, "second": runs}
    assert [reference() for reference in toy.outputs.values()] == [None, None]


@pytest.mark.parametrize("drifting", [0, 1])
def test_verify_compares_each_output(drifting):
    factors = iter([1.0, 2.0])

    def pair(x):
        outputs = [x + 1, x + 2]
        outputs[drifting] *= next(factors)
        return tuple(outputs)

    toy = Toy([LayerPlan.of(["pair"])], verify=True)
    tape = toy.tape()
    outputs = tape.op("pair", pair, torch.ones(4, requires_grad=True))
    tape.op("join", torch.mul, *outputs).sum().backward()
    with pytest.raises(UserError, match="layer 0, op pair gave a different result"):
        toy.manager.finish_iteration(ONE_RANK)


@pytest.mark.usefixtures("no_collector")
def test_noted_recipes_rebuild_one_layer_early_and_keep_nothing_alive():
    toy = Toy([LayerPlan.of(["exp"])] * 2)
    with toy.manager.noting_recipes() as recipes:
        output = toy(torch.ones(4, requires_grad=True))
    rebuild(recipes[1])
    assert toy.calls["exp"] == 3
    output.sum().backward()
    assert toy.calls["exp"] == 4
    assert [[reference() for reference in layer] for layer in recipes] == [[None], [None]]


def test_replays_are_timed_for_one_iteration_only():
    toy = Toy([LayerPlan.of(["exp"])])
    replay_seconds = toy.manager.time_replays(torch.device("cpu"))
    gradient(toy)
    toy.manager.finish_iteration(ONE_RANK)
    seconds = replay_seconds()
    gradient(toy)
    assert replay_seconds() == seconds > 0
