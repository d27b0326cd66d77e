"""Putting a model under a budget and taking it out again, and what is refused."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import megasel
from megasel.recompute.capture.blocks import choose_blocks
from tests.capture.models import Block, both, family, family_loss, stack, stack_loss, train


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_block_is_refused(reentrant):
    def loss_of(model):
        return checkpoint(model[1], model[0](torch.randn(4, 16)), use_reentrant=reentrant).sum()

    with pytest.raises(RuntimeError, match="turn that off"):
        train(stack(), loss_of, {})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("comes_first", [False, True])
def test_transformers_own_checkpointing_is_taken_over_and_given_back(comes_first, reentrant):
    model, runs = family("llama", use_cache=True), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))

    def runs_in_a_step(model):
        runs.clear()
        family_loss(model).backward()
        return len(runs)

    enable = partial(model.gradient_checkpointing_enable, {"use_reentrant": reentrant})
    if comes_first:
        enable()
    handle = megasel.selective_recompute(model)
    if not comes_first:
        enable()
    assert [runs_in_a_step(model) for _ in range(3)] == [1, 1, 1]
    assert "saved (6" in str(handle)
    assert runs_in_a_step(copy.deepcopy(model)) == 2
    handle.remove()
    assert runs_in_a_step(model) == 2


@pytest.mark.parametrize("transform", ["jvp", "vjp", "vmap"])
def test_transforms_of_torch_func_are_refused(transform):
    megasel.selective_recompute(model := stack())
    x = torch.randn(2, 4, 16)
    calls = {
        "jvp": lambda: torch.func.jvp(model, (x,), (x,)),
        "vjp": lambda: torch.func.vjp(model, x),
        "vmap": lambda: torch.func.vmap(model)(x),
    }
    with pytest.raises(RuntimeError, match="selective_recompute does not go with"):
        calls[transform]()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_block_works(reentrant):
    build = partial(stack, lambda _, h: checkpoint(torch.sin, h, use_reentrant=reentrant))
    assert both(build, stack_loss, {"activation_budget": 0.5}).is_planned


def test_compiling_a_whole_model_as_one_graph_is_refused():
    megasel.selective_recompute(model := stack())
    with pytest.raises(RuntimeError, match="does not go with fullgraph=True"):
        stack_loss(torch.compile(model, backend="eager", fullgraph=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation_budget": 0}, "above 0 and at most 1"),
        ({"activation_budget": "0.4"}, "above 0 and at most 1"),
        ({"memory_budget": "70 gigs"}, "a size such as 70GiB"),
        ({"memory_budget": 0.4}, "above 0 bytes"),
        ({"memory_budget": "1GB", "activation_budget": 0.4}, "exclude each other"),
        ({"blocks": nn.Conv2d}, "has no such blocks"),
        ({"blocks": [nn.Linear(1, 1)]}, "not in the model"),
        ({"blocks": nn.Module}, "lies inside another"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(options, message):
    with pytest.raises(ValueError, match=message):
        megasel.selective_recompute(model := stack(), **options)
    assert "forward" not in vars(model[1])


def test_which_blocks_are_found():
    def names(model, blocks=None):
        return list(choose_blocks(model, blocks).values())

    assert names(stack()) == names(stack(), Block) == ["1", "2", "3"]
    assert names(family("mixtral")) == [f"model.layers.{n}" for n in range(3)]
    assert names(family("t5")) == [
        f"{side}coder.block.{n}" for side in ("en", "de") for n in (0, 1)
    ]
    stages = [f"resnet.encoder.stages.{stage}.layers.{n}" for stage in (0, 1) for n in (0, 1)]
    assert names(family("resnet")) == stages
    pairs = nn.ModuleList(nn.ModuleList([Block(None), nn.Linear(2, 2)]) for _ in range(2))
    assert names(pairs) == ["0.0", "1.0"]
    assert names(family("mixtral", num_hidden_layers=1)) == ["model.layers.0"]
    other = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    assert names(nn.Sequential(nn.Linear(2, 2), Block(None), other, Block(None))) == ["1", "2", "3"]
    assert names(nn.ModuleList([Block(None), other])) == ["0", "1"]
    with pytest.raises(ValueError, match="no repeated blocks; give blocks="):
        names(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))


@pytest.mark.quick
def test_state_dict_copies_and_remove():
    model = family("llama")
    keys, attributes = list(model.state_dict()), [set(vars(m)) for m in model.modules()]
    trained = train(model, family_loss, {})
    assert trained.is_planned
    handle = trained.handle
    assert list(model.state_dict()) == keys
    with pytest.raises(ValueError, match="already"):
        megasel.selective_recompute(model)
    model.recompute = handle
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        family_loss(twin).backward()
        assert all(weight.grad is not None for weight in twin.parameters())
        assert all(weight.grad is None for weight in model.parameters())
    assert b"megasel." not in pickle.dumps(model)
    del model.recompute
    handle.remove()
    assert [set(vars(m)) for m in model.model.layers.modules()] == attributes[3:-3]
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_importing_megasel_does_not_import_torch():
    check = "import sys, megasel; megasel.selective_recompute; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
