"""Blocks that are drawn at random train as they do without megasel.

A program is a list of steps. Each takes two of the tensors so far, all of shape (rows, 64), and
adds one more. Set RANDOM_PROGRAMS to try more seeds than the suite does.
"""

import os
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megasel.recompute.capture import values
from tests.capture.models import AUTOCAST, counting_replays, stack, train
from tests.capture.plans import differs, recomputed
from tests.capture.test_kernels import AddInPlace, Swish, swish_outside_any_function

SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", 16)))


def swap_halves(a, _):
    left, right = a.chunk(2, 1)
    return torch.cat([right, -left], 1)


def sorted_and_gathered(a, b):
    ordered, order = a.sort(dim=1, stable=True)
    return ordered + b.gather(1, order)


def standardized(a, _):
    variance, mean = torch.var_mean(a, 1, keepdim=True)
    return (a - mean) * (variance + 1).rsqrt()


def assign_columns(a, b):
    a[:, 8:24] = b[:, 40:56] * 0.5
    return a


def assign_by_mask(a, b):
    a[b > 0.2] = 0.1
    return a


def scale_a_view(a, _):
    a.t()[::3].mul_(0.7)
    return a


def clamp_unseen_by_autograd(a, _):
    a.data.clamp_(-0.6, 0.6)
    return a


def swap_data(a, _):
    a.data = a.data * 0.9
    return a


def scale_both(a, b):
    torch._foreach_mul_([a.data, b.data], 0.9)
    return a


def without_gradient(a, b):
    with torch.no_grad():
        gate = b.sigmoid()
    return a * gate


PURE = {
    "transposed twice": lambda a, _: a.t().contiguous().t(),
    "a view": lambda a, _: a.unflatten(1, (4, 16)).flatten(1),
    "heads": lambda a, _: a.unflatten(1, (4, 16)).transpose(1, 2).flatten(1),
    "an expanded row": lambda a, b: a[-1:].expand_as(b) + b,
    "detached": lambda a, _: a.detach(),
    "halves": swap_halves,
    "clone": lambda a, _: a.clone(),
    "tanh": lambda a, _: a.tanh(),
    "sin": lambda a, _: a.sin(),
    "add": torch.add,
    "mul": lambda a, b: (a * b).clamp(-3, 3),
    "where": lambda a, b: torch.where(a > b, a, b * 0.5),
    "attention": lambda a, b: (a @ b.to(a.dtype).t()).softmax(1) @ a,
    "dropout": lambda a, _: F.dropout(a, 0.2),
    "noise": lambda a, _: a * torch.rand_like(a),
    "to bf16": lambda a, _: a.bfloat16(),
    "to fp32": lambda a, _: a.float(),
    "the sign bit": lambda a, b: a * (b.detach().float().contiguous().view(torch.int32) < 0),
    "sort": sorted_and_gathered,
    "var_mean": standardized,
    "topk": lambda a, b: b.scatter(1, *reversed(a.to(b.dtype).topk(5))),
    "layer norm": lambda a, _: F.layer_norm(a, (64,)),
    "a number": lambda a, b: a + b[0, 0].item() / 4,
    "no_grad": without_gradient,
    "zeros": lambda a, _: torch.zeros_like(a),
    "a kernel": lambda a, _: Swish.apply(a.float()),
    "a bare kernel": lambda a, b: a + swish_outside_any_function(b.float()),
}
IN_PLACE = {
    "add_": lambda a, b: a.add_(b * 0.5),
    "mul_": lambda a, b: a.mul_(b.sigmoid()),
    "relu_": lambda a, _: a.relu_(),
    "dropout_": lambda a, _: F.dropout(a, 0.2, inplace=True),
    "copy_": lambda a, b: a.copy_(b.flip(0)),
    "columns": assign_columns,
    "a mask": assign_by_mask,
    "through a view": scale_a_view,
    "through data": clamp_unseen_by_autograd,
    "other data": swap_data,
    "foreach": scale_both,
    "a kernel in place": lambda a, b: AddInPlace.apply(a, b.float()),
}
STEPS = PURE | IN_PLACE


def run(program, block, h):
    tensors = [h, h + block.mean]
    for name, first, second in program:
        tensors.append(STEPS[name](tensors[first], tensors[second]))
    block.mean.lerp_(tensors[-1].detach().float().mean(0), 0.1)
    return sum(tensor.float().sin() for tensor in tensors[::-3])


def loss_of(model):
    return model(torch.randn(torch.randint(4, 40, ()), 16)).float().square().mean()


def is_valid(program, context):
    """Whether plain torch accepts it. Autograd refuses many changes in place."""
    model = stack(partial(run, program))[:2]
    try:
        with context():
            loss = loss_of(model)
        loss.backward()
    except (RuntimeError, TypeError):
        return False
    return True


def draw_program(seed):
    """Return a valid program, and the context of its forward pass."""
    draw, program = random.Random(seed), []
    context = AUTOCAST if seed % 4 == 3 else nullcontext
    for _ in range(draw.randint(6, 20)):
        name = draw.choice([*draw.choice([PURE, PURE, IN_PLACE])])
        count = len(program) + 2
        step = name, draw.choice([count - 1, draw.randrange(count)]), draw.randrange(count)
        if is_valid([*program, step], context):
            program.append(step)
    return program, context


def check(program, context):
    def build():
        return stack(partial(run, program))

    def twice_backward(model):
        with context():
            loss = loss_of(model)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    recomputed(build, loss_of, context=context)
    recomputed(build, step=twice_backward, random_plans=1, steps=2)
    plain = train(build(), loss_of, context=context)
    for share in (0.6, 0.9):
        options = {"activation_budget": share, "verify": True}
        with counting_replays() as replayed:
            assert train(build(), loss_of, options, context=context) == plain, share
        assert replayed


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    program, context = draw_program(seed)
    print(*program, sep="\n")  # pytest shows it if the test fails.
    check(program, context)


def test_a_kept_tensor_whose_data_is_swapped_is_made_again():
    """Its old storage is gone, and a later one may have the same id."""
    program = [("other data", 0, 0), ("clone", 1, 1), ("clone", 3, 3), ("tanh", 1, 1)]
    recomputed(partial(stack, partial(run, program)), loss_of, random_plans=12, context=AUTOCAST)


def test_control_programs_differ_if_a_replay_writes_to_what_others_read(monkeypatch):
    monkeypatch.setattr(values, "copy_of_storage", lambda tensor: tensor.data)
    with differs():
        check([("add", 0, 1), ("add_", 0, 1), ("sin", 2, 2), ("mul", 0, 4)], nullcontext)
