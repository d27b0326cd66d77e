"""What megasel cannot replay op by op is checkpointed whole, or refused. It never guesses."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import megasel
from megasel.capture import recorder
from megasel.capture.blocks import choose_blocks
from tests.capture.models import Block, both, family, family_loss, stack, stack_loss, train


class UnseenSine(torch.autograd.Function):
    """Like a Triton kernel, it writes into memory behind the dispatcher's back."""

    @staticmethod
    def forward(ctx, x, allocate):
        ctx.save_for_backward(x)
        np.sin(x.detach().numpy(), out=(output := allocate(x)).numpy())
        return output

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos(), None


def unseen(allocate):
    return lambda _, h: UnseenSine.apply(h, allocate)


REASONS = {
    "depends on its data": lambda _, h: h.sin() if h.sum() > 0 else h.tanh(),
    "depends on its data (aten.nonzero": lambda _, h: h + h[(h[:, 0] > 0).nonzero()[:, 0]].sum(0),
    "dispatcher does not see": unseen(torch.empty_like),
    "torch's dispatcher does not see": unseen(torch.zeros_like),
    "something else than was recorded": lambda b, h: h.sin() if b.calls > 2 else h.tanh(),
    "changes a tensor that it has saved": lambda _, h: torch.rrelu(h, training=True),
    "sparse tensors": lambda _, h: torch.sparse.mm(torch.eye(len(h)).to_sparse(), h),
}


@pytest.mark.parametrize("reason", REASONS)
def test_such_a_block_is_checkpointed_whole_and_that_is_said_once(reason):
    planned = both(partial(stack, REASONS[reason]), stack_loss, {"activation_budget": 0.1}, steps=5)
    (warning,) = planned.warnings
    assert reason in warning
    assert "1-3: checkpointed whole" in str(planned.handle)


def test_control_replaying_an_unseen_kernels_output_is_wrong(monkeypatch):
    monkeypatch.setattr(recorder._Recorder, "_check_unchanged", lambda *_, **__: None)
    build = partial(stack, unseen(torch.zeros_like))
    assert train(build(), stack_loss, {"activation_budget": 0.1}) != train(build(), stack_loss)


def test_experts():
    planned = both(partial(family, "mixtral"), family_loss)
    assert len(planned.warnings) == 1
    assert "model.layers.0-2: checkpointed whole" in str(planned.handle)


def test_a_generator_that_cannot_be_rewound_is_refused():
    generator = torch.Generator()
    with pytest.raises(ValueError, match="make it an attribute"):
        train(stack(lambda _, h: h * torch.rand(64, generator=generator)), stack_loss, {})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_block_is_refused(reentrant):
    def loss_of(model):
        return checkpoint(model[1], model[0](torch.randn(4, 16)), use_reentrant=reentrant).sum()

    with pytest.raises(RuntimeError, match="turn that off"):
        train(stack(), loss_of, {})


@pytest.mark.parametrize("comes_first", [False, True])
def test_transformers_own_checkpointing_is_refused(comes_first):
    model = family("llama")
    calls = [model.gradient_checkpointing_enable, partial(megasel.selective_recompute, model)]
    for call in calls if comes_first else calls[::-1]:
        call()
    with pytest.raises((RuntimeError, ValueError), match="checkpointing"):
        train(model, family_loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_block_works(reentrant):
    both(partial(stack, lambda _, h: checkpoint(torch.sin, h, use_reentrant=reentrant)), stack_loss)


def test_compile_is_refused_before_and_after():
    with pytest.raises(RuntimeError, match=r"does not go with torch\.compile"):
        megasel.selective_recompute(torch.compile(stack(), backend="eager"))
    megasel.selective_recompute(model := stack())
    with pytest.raises(RuntimeError, match=r"does not go with torch\.compile"):
        stack_loss(torch.compile(model, backend="eager"))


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
    with pytest.raises(ValueError, match="no repeated blocks; give blocks="):
        names(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))


def test_state_dict_copies_and_remove():
    model = family("llama")
    keys, attributes = list(model.state_dict()), [set(vars(m)) for m in model.modules()]
    handle = train(model, family_loss, {}).handle
    assert list(model.state_dict()) == keys
    with pytest.raises(ValueError, match="already"):
        megasel.selective_recompute(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        family_loss(twin).backward()
        assert all(weight.grad is not None for weight in twin.parameters())
        assert all(weight.grad is None for weight in model.parameters())
    handle.remove()
    assert [set(vars(m)) for m in model.model.layers.modules()] == attributes[3:-3]


def test_importing_megasel_does_not_import_torch():
    check = "import sys, megasel; megasel.selective_recompute; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
