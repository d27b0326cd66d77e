"""Custom functions, and kernels that the dispatcher cannot see.

NumPy stands for Triton and for C++ extensions: as they do, it gets a tensor's address, and reads or
writes there without telling torch.
"""

import ctypes
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.autograd import Function

from megasel.recompute.capture import functions, storages
from megasel.recompute.capture.values import RandomState
from tests.capture.models import AUTOCAST, stack, stack_loss, train
from tests.capture.plans import differs, recomputed
from tests.capture.test_user_code import (
    OUTSIDE,
    changing_each_block,
    loss_with_collected_terms,
    shifted,
    step_that_draws_around_backward,
    with_large_buffers,
)


def memory_of(tensor):
    """An array at the address of this fp32 tensor, valid for as long as the tensor is."""
    if tensor.dtype is not torch.float32:
        raise TypeError("the kernels are written for fp32")
    start = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(
        np.ctypeslib.as_array(start, (1,)), tensor.shape, strides
    )


def sigmoid(array):
    return (1 + np.tanh(array / 2)) / 2


def swish_outside_any_function(x, allocate=torch.empty_like):
    y = allocate(x)
    memory_of(y)[:] = memory_of(x) * sigmoid(memory_of(x))
    return y


def slope_of_swish(x):
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Swish(Function):
    @staticmethod
    def forward(ctx, x, allocate=None):
        ctx.save_for_backward(x)
        return swish_outside_any_function(x, getattr(torch, allocate or "empty_like"))

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return (gradient * slope_of_swish(x), None)[: len(ctx.needs_input_grad)]


class SwishInOwnMemory(Swish):
    """torch does not even allocate its result."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(memory_of(x) * sigmoid(memory_of(x)))


class SwishWithSetupContext(Swish):
    @staticmethod
    def forward(x):
        return swish_outside_any_function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


class NestedSwish(Swish):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Swish.apply(x * 2).div_(2)


class AddInPlace(Function):
    @staticmethod
    def forward(ctx, total, term):
        memory_of(total)[:] += memory_of(term)
        ctx.mark_dirty(total)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


class Rotate(Function):
    """As Liger's rotary embedding: it returns views of its arguments, and marks none as dirty."""

    @staticmethod
    def forward(ctx, q, k):
        for each in (q, k):
            memory_of(each)[:, ::2] *= -1
        return q.view_as(q), k.view_as(k)

    @staticmethod
    def backward(ctx, *gradients):
        signs = torch.tensor([-1.0, 1.0]).repeat(32)
        return tuple(gradient * signs for gradient in gradients)


class Norm(Function):
    """It saves an intermediate, keeps a number on `ctx`, and has a second output."""

    @staticmethod
    def forward(ctx, x, weight, scale):
        y, inverse = torch.empty_like(x), x.new_empty(len(x), 1)
        memory_of(inverse)[:] = (np.square(memory_of(x)).mean(1, keepdims=True) + 1e-5) ** -0.5
        memory_of(y)[:] = memory_of(x) * memory_of(inverse) * memory_of(weight) * scale
        ctx.save_for_backward(x, weight, inverse)
        ctx.scale = scale
        ctx.mark_non_differentiable(peak := y.amax(1, keepdim=True))
        return y, peak

    @staticmethod
    def backward(ctx, gradient, _):
        x, weight, inverse = ctx.saved_tensors
        unit, scaled = x * inverse, gradient * weight * ctx.scale
        of_x = inverse * (scaled - unit * (scaled * unit).mean(1, keepdim=True))
        return of_x, (gradient * unit * ctx.scale).sum(0), None


class SwiGLU(Function):
    """As Liger's: backward writes the gradients over the tensors that forward has saved."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        y = swish_outside_any_function(gate)
        memory_of(y)[:] *= memory_of(up)
        return y

    @staticmethod
    def backward(ctx, gradient):
        gate, up = ctx.saved_tensors
        of_gate, of_up = gradient * up * slope_of_swish(gate), gradient * gate * gate.sigmoid()
        memory_of(gate)[:], memory_of(up)[:] = memory_of(of_gate), memory_of(of_up)
        return gate, up


def normed(block, h):
    y, peak = Norm.apply(h, block.up.bias, 1 + block.calls / 8)
    return y * peak.sigmoid()


def added_after_a_read(_, h):
    waves = (h * 2).sin()
    return AddInPlace.apply(h, waves).tanh()


def idle_at_first(block, h):
    """The term is zero in the first step, as a new adapter's is."""
    return AddInPlace.apply(h, h.detach().sin() * (block.calls - 1)).tanh()


# By name: the middle of a block, and the function that must be replayed as one op.
KERNELS = {
    "into empty": (lambda _, h: Swish.apply(h), Swish),
    "into zeros": (lambda _, h: Swish.apply(h, "zeros_like"), Swish),
    "from a strided view": (lambda _, h: Swish.apply(h.t()[::2]).t().repeat(1, 2), Swish),
    "setup_context": (lambda _, h: SwishWithSetupContext.apply(h), SwishWithSetupContext),
    "within another function": (lambda _, h: NestedSwish.apply(h), NestedSwish),
    "in place": (added_after_a_read, AddInPlace),
    "in place, and idle at first": (idle_at_first, AddInPlace),
    "in place without mark_dirty": (lambda _, h: torch.mul(*Rotate.apply(h + 1, h * 2)), Rotate),
    "intermediates and attributes": (normed, Norm),
    "backward overwrites what was saved": (lambda _, h: SwiGLU.apply(h + 1, h * 2), SwiGLU),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_function_with_an_unseen_kernel_is_replayed_as_one_op(name):
    inner, function = KERNELS[name]
    assert recomputed(partial(stack, inner))[function.__name__] == 3


@pytest.mark.quick
def test_a_function_with_an_unseen_kernel_under_autocast():
    replayed = recomputed(partial(stack, lambda b, h: normed(b, h.float())), context=AUTOCAST)
    assert replayed["Norm"] == 3


def test_a_result_in_memory_that_torch_did_not_allocate():
    assert recomputed(partial(stack, lambda _, h: SwishInOwnMemory.apply(h)))["gelu"] == 3


@pytest.mark.parametrize("name", ["into zeros", "in place", "in place, and idle at first"])
def test_control_if_unseen_kernels_go_unnoticed_it_differs(monkeypatch, name):
    monkeypatch.setattr(storages, "is_untouched", lambda _: True)
    with differs():
        recomputed(partial(stack, KERNELS[name][0]))


class Softsign(Function):
    """It has only torch's operators, and counts its calls."""

    calls = 0

    @staticmethod
    def forward(ctx, x):
        Softsign.calls += 1
        ctx.save_for_backward(divisor := x.abs().add_(1))
        return x / divisor

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].square()


def test_a_function_of_torchs_operators_is_replayed_without_its_python(monkeypatch):
    monkeypatch.setattr(Softsign, "calls", 0)
    build = partial(stack, lambda _, h: Softsign.apply(h))
    assert recomputed(build, random_plans=0, steps=2)["abs"] == 3
    runs, steps, blocks = 2, 2, 3
    assert Softsign.calls == runs * steps * blocks


def test_a_kernel_that_is_only_launched_from_the_second_step_on():
    class Late(Function):
        @staticmethod
        def forward(ctx, x, is_launched):
            y = x.clone()
            if is_launched:
                memory_of(y)[:] += 1
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    assert recomputed(partial(stack, lambda b, h: Late.apply(h, b.calls > 1)))["Late"] == 3


def test_backward_overwrites_a_tensor_from_which_an_auxiliary_loss_is_recomputed():
    """The auxiliary loss saves softmax(h), and its backward comes after the function's."""
    build = partial(stack, lambda _, h: SwiGLU.apply(h, h + 1))
    replayed = recomputed(build, loss_with_collected_terms)
    assert replayed["SwiGLU"] == replayed["_softmax"] == 3


class SquaredError(Function):
    """As Liger's cross entropy: forward writes the gradient over its argument, and saves that."""

    @staticmethod
    def forward(ctx, x):
        errors = x.new_empty(len(x), 1)
        memory_of(errors)[:] = np.square(memory_of(x) - 1).mean(1, keepdims=True)
        memory_of(x)[:] = (memory_of(x) - 1) / 32
        ctx.save_for_backward(x.detach())
        return errors

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_forward_overwrites_an_argument_that_it_saves_but_does_not_return():
    assert recomputed(partial(stack, lambda _, h: h * SquaredError.apply(h * 2)))["gelu"] == 3


class Fill(Function):
    """Its result is in an argument, as with the `out` of many extensions."""

    @staticmethod
    def forward(ctx, x, out):
        memory_of(out)[:] = sigmoid(memory_of(x))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def test_forward_fills_an_argument_that_it_neither_saves_nor_returns():
    def inner(_, h):
        gate = torch.zeros_like(h)
        return Fill.apply(h, gate) * gate

    assert recomputed(partial(stack, inner))["gelu"] == 3


# Kernels that draw random numbers, or have state.

NUMPY_BITS = np.random.PCG64()
SEEDS = {
    "torch's generator": lambda: int(torch.randint(1 << 30, ())),
    "Python's random": lambda: random.getrandbits(30),
    "NumPy's random": lambda: np.random.randint(1 << 30),
    "a torch.Generator": lambda: int(torch.randint(1 << 30, (), generator=OUTSIDE)),
    "a NumPy Generator": NUMPY_BITS.random_raw,
}


class Dropout(Function):
    """As flash attention: it keeps only a seed, from which backward draws the mask again."""

    @staticmethod
    def forward(ctx, x, source):
        ctx.seed, y = SEEDS[source](), torch.empty_like(x)
        memory_of(y)[:] = memory_of(x) * Dropout.mask(ctx.seed, x.shape)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(Dropout.mask(ctx.seed, gradient.shape)), None

    @staticmethod
    def mask(seed, shape):
        return np.random.default_rng(seed).random(shape) > 0.2


def with_dropout_kernel(source):
    random.seed(2)
    OUTSIDE.manual_seed(2)
    NUMPY_BITS.state = np.random.PCG64(2).state
    return stack(lambda _, h: Dropout.apply(h, source))


@pytest.mark.parametrize("source", [each for each in SEEDS if each != "a NumPy Generator"])
def test_a_kernel_that_draws_its_seed(source):
    build = partial(with_dropout_kernel, source)
    replayed = recomputed(build, step=step_that_draws_around_backward)
    assert replayed["gelu" if source.startswith("a ") else "Dropout"] == 3


def test_verify_names_a_kernel_that_draws_from_a_generator_of_its_own():
    with pytest.raises(RuntimeError, match="in block 3 gave a different result"):
        train(with_dropout_kernel("a NumPy Generator"), stack_loss, {"verify": True})


def test_control_a_kernel_that_draws_another_seed_differs(monkeypatch):
    monkeypatch.setattr(functions, "RandomState", lambda each, **_: RandomState(each))
    with differs():
        recomputed(partial(with_dropout_kernel, "Python's random"))


class Center(Function):
    """As a fused batch norm, it moves a running mean. `uses_torch` says who writes to that."""

    @staticmethod
    def forward(ctx, x, mean, uses_torch):
        y = torch.empty_like(x)
        memory_of(y)[:] = memory_of(x) - memory_of(mean).reshape(-1, 64)[0]
        if uses_torch:
            mean.add_(y.mean(0))
        else:
            memory_of(mean)[:] += memory_of(y).mean(0)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


@pytest.mark.parametrize("uses_torch", [True, False])
@pytest.mark.parametrize("build", [stack, with_large_buffers])
def test_a_kernel_that_moves_a_buffer(build, uses_torch):
    def step(model):
        (loss := stack_loss(model)).backward(retain_graph=True)
        loss.backward()
        return loss

    inner = lambda block, h: Center.apply(h, block.mean, uses_torch)  # noqa: E731
    assert recomputed(partial(build, inner), step=step)["gelu"] == 6


class SwishOfModule(Swish):
    """It reads a module's attribute, which may be another by the time of backward."""

    @staticmethod
    def forward(ctx, x, module):
        ctx.save_for_backward(x)
        return swish_outside_any_function(shifted(module, x))


def test_a_function_that_is_given_a_module_is_kept_and_the_rest_recomputed():
    step = changing_each_block(lambda block: block.mean.add_(0.3))
    replayed = recomputed(partial(stack, lambda b, h: SwishOfModule.apply(h, b)), step=step)
    assert (replayed["SwishOfModule"], replayed["gelu"]) == (0, 3)


def test_a_function_that_reads_a_buffer_from_its_closure():
    def inner(block, h):
        class Shifted(Swish):
            @staticmethod
            def forward(ctx, x):
                return SwishOfModule.forward(ctx, x, block)

        return Shifted.apply(h)

    step = changing_each_block(lambda block: block.mean.add_(0.3))
    assert recomputed(partial(stack, inner), step=step)["gelu"] == 3


def test_a_kernels_weight_that_gets_other_data_before_backward():
    def swap(block):
        block.up.bias.data = block.up.bias.data * 0.5

    assert recomputed(partial(stack, normed), step=changing_each_block(swap))["gelu"] == 3


# Kernels outside of any function.


def bare_in_place(_, h):
    gate = h.detach().sigmoid()
    early = (h + gate).sin()
    memory_of(gate)[:] **= 2
    return (early + gate).tanh()


def bare_after_saving(_, h):
    """The plain model's backward pass reads the changed tensor."""
    waves = h.sin()
    memory_of(h)[:] *= 0.5
    return waves


def bare_with_an_early_address(_, h):
    gate = h.detach().sigmoid()
    memory = memory_of(gate)
    early = (h + gate).sin()
    memory **= 2
    return (early + gate).tanh()


BARE = {
    "into empty": lambda _, h: h * swish_outside_any_function(h),
    "into zeros": lambda _, h: h * swish_outside_any_function(h, torch.zeros_like),
    "in place": bare_in_place,
    "after autograd has saved the tensor": bare_after_saving,
}


@pytest.mark.parametrize("name", BARE)
def test_a_kernel_outside_of_any_function(name):
    assert recomputed(partial(stack, BARE[name]))["gelu"] == 3


def test_a_write_through_an_address_that_was_taken_earlier_is_refused():
    with pytest.raises(RuntimeError, match="was changed before backward"):
        recomputed(partial(stack, bare_with_an_early_address))


def test_control_if_a_bare_kernel_goes_unnoticed_it_differs(monkeypatch):
    monkeypatch.setattr(storages, "is_untouched", lambda _: True)
    with differs():
        recomputed(partial(stack, BARE["into zeros"]))


# Operators that a library has registered, and compiled code.


@torch.library.custom_op("megasel_tests::noisy_swish", mutates_args=())
def noisy_swish(x: Tensor) -> Tensor:
    return swish_outside_any_function(x).add_(torch.rand_like(x))


@torch.library.custom_op("megasel_tests::square_", mutates_args=["x"])
def square_(x: Tensor) -> None:
    memory_of(x)[:] **= 2


@torch.library.custom_op("megasel_tests::jitter", mutates_args=())
def jitter(x: Tensor) -> Tensor:
    return x + random.random() + np.random.rand()


noisy_swish.register_autograd(Swish.backward, setup_context=SwishWithSetupContext.setup_context)


def squared_gate(_, h):
    gate = h.detach().sigmoid()
    early = (h + gate).sin()
    square_(gate)
    return early * gate


LIBRARY = {
    "noisy_swish": lambda _, h: noisy_swish(h),
    "square_": squared_gate,
    "jitter": lambda _, h: h * jitter(h.detach()),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_an_operator_of_torch_library(name):
    def build():
        random.seed(2)
        OUTSIDE.manual_seed(2)
        return stack(LIBRARY[name])

    assert recomputed(build, step=step_that_draws_around_backward)[name] == 3


def test_a_compiled_function_within_a_block():
    compiled = torch.compile(lambda h: nn.functional.dropout(h.sin(), 0.1) * h, backend="aot_eager")
    assert recomputed(partial(stack, lambda _, h: compiled(h)))["gelu"] == 3
