"""Lazy logits: the plain model's bits with one copy of the logits, and slices under exact=False."""

import copy
import io
from contextlib import closing, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.trainer_pt_utils import LabelSmoother

import megasel
from megasel.device import matmul
from megasel.device.memory import MemoryMeter
from megasel.recompute.capture.head import rules
from megasel.recompute.capture.head.lazy import LazyTensor
from tests.capture.models import AUTOCAST, Block, both, train

# Odd sizes leave tails in every vector loop and in the last piece.
VOCAB, ROWS, LENGTH = 1003, 3, 43


class Model(nn.Module):
    def __init__(self, dtype=torch.float32, bias=False, tied=False, frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB, 16)
        self.blocks = nn.Sequential(*(Block(lambda _, h: h.tanh()) for _ in range(2)))
        self.head = nn.Linear(16, VOCAB, bias).requires_grad_(not frozen)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        if tied:
            self.head.weight = self.embedding.weight
        self.to(dtype)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def batch(length=LENGTH):
    tokens = torch.randint(VOCAB, (ROWS, length))
    return tokens, tokens.roll(-1, 1).masked_fill(tokens % 5 == 0, -100)


def wide(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def usual(logits, labels, **options):
    return F.cross_entropy(wide(logits).view(-1, VOCAB), labels.flatten(), **options)


def shifted(logits, labels):
    return usual(logits[..., :-1, :].contiguous(), labels[:, 1:])


def in_place_scale(logits, labels):
    logits /= 0.7
    return usual(logits, labels)


def log_probabilities(logits, labels):
    picked = logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))
    return -F.logsigmoid(picked[0].sum() - picked[1].sum())


def with_metrics(logits, labels):
    accuracy = (logits.argmax(-1) == labels).float().mean()
    return usual(logits, labels) + accuracy + logits.detach().max(-1).values.mean()


def hooked(logits, labels):
    loss = usual(logits, labels)
    logits.register_hook(lambda grad: grad * 3)
    return loss


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def edited_through_data(logits, labels):
    logits.data.div_(0.3)
    return usual(logits, labels)


def given_other_data(logits, labels):
    logits.data = logits.data.clamp(-0.3, 0.3)
    return usual(logits, labels)


def with_token_temperatures(logits, labels):
    temperatures = 1 + torch.rand(ROWS, LENGTH - 1, 1, dtype=logits.dtype)
    return usual(logits[:, :-1] / temperatures, labels[:, 1:])


def banned_column(logits, labels):
    logits[..., 7] = -30
    return usual(logits, labels)


# These losses never need all rows at once.
ROWWISE = {
    "usual": usual,
    "own type": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    "sum": lambda logits, labels: usual(logits, labels, reduction="sum") / 77,
    "none": lambda logits, labels: usual(logits, labels, reduction="none").square().mean(),
    "ignoring 0": lambda logits, labels: usual(logits, labels.clamp(min=0), ignore_index=0),
    "smoothed": lambda logits, labels: usual(logits, labels, label_smoothing=0.1),
    "shifted": shifted,
    "capped": lambda logits, labels: usual(torch.tanh(logits / 3) * 3, labels),
    "clamped": lambda logits, labels: usual(logits.clamp(-0.5, 0.5), labels),
    "scaled in place": in_place_scale,
    "z-loss": lambda logits, labels: usual(logits, labels) + wide(logits).logsumexp(-1).mean(),
    "two losses": lambda logits, labels: usual(logits, labels) + shifted(logits, labels),
    "half detached": lambda logits, labels: usual(logits + logits.detach(), labels),
    "log-probabilities": log_probabilities,
    "metrics": with_metrics,
    "hooked": hooked,
    "edited through data": edited_through_data,
    "token temperatures": with_token_temperatures,
    "size_average": lambda logits, labels: usual(logits, labels, size_average=False) / 99,
    "custom function": lambda logits, labels: usual(Halved.apply(logits), labels),
}
OTHERS = {
    "other data": given_other_data,
    "axis": lambda logits, labels: logits.gather(axis=-1, index=labels[..., None].abs()).mean(),
    "Trainer's smoothing": lambda logits, labels: LabelSmoother()({"logits": logits}, labels, True),
    "transposed": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "class weights": lambda logits, labels: usual(
        logits, labels, weight=wide(torch.rand(VOCAB, dtype=logits.dtype))
    ),
    "distilled": lambda logits, _: F.mse_loss(logits, torch.randn_like(logits)),
    "last token": lambda logits, labels: usual(logits[:, -1].contiguous(), labels[:, -2]),
    "masked": lambda logits, labels: usual(logits[labels >= 0], labels[labels >= 0]),
    "by sample": lambda logits, labels: sum(map(usual, logits, labels)),
    "fewer columns": lambda logits, _: logits[..., :50].logsumexp(-1).mean(),
    "banned column": banned_column,
    "unsqueezed in place": lambda logits, labels: usual(logits.unsqueeze_(0), labels),
}
LOSSES = ROWWISE | OTHERS


def loss_with(function, length=LENGTH):
    def loss_of(model):
        tokens, labels = batch(length)
        return function(model(tokens), labels)

    return loss_of


@pytest.fixture(autouse=True)
def thin_slices(monkeypatch):
    monkeypatch.setattr(matmul, "MIN_SLICE_TOKENS", 24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_keeps_its_bits(name, dtype):
    run = both(lambda: Model(dtype), loss_with(LOSSES[name]), {"activation_budget": 1}, steps=2)
    if name in ROWWISE:
        assert "hold one copy" in str(run.handle)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["bias", "tied", "frozen"])
@pytest.mark.parametrize("context", [nullcontext, AUTOCAST])
def test_every_kind_of_head_keeps_its_bits(kind, context):
    run = both(lambda: Model(**{kind: True}), loss_with(usual), steps=2, context=context)
    assert "hold one copy" in str(run.handle)


def test_a_wrong_gradient_would_be_noticed(monkeypatch):
    scatter = rules._scatter
    monkeypatch.setattr(rules, "_scatter", lambda *args: scatter(*args) * (1 + 2**-20))
    with pytest.raises(AssertionError):
        both(Model, loss_with(usual), steps=2)


@pytest.mark.parametrize("name", ["capped", "smoothed", "z-loss", "clamped"])
def test_the_bits_do_not_depend_on_how_threads_divide_the_rows(name):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        both(Model, loss_with(LOSSES[name]), steps=1)
    finally:
        torch.set_num_threads(threads)


def assert_close(one, two):
    for ours, theirs in zip(one.numbers, two.numbers, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", LOSSES)
def test_slices_change_only_the_order_of_sums(name):
    def run(options):
        return train(Model(torch.float64, bias=True), loss_with(LOSSES[name]), options, steps=2)

    sliced = run({"exact": False})
    assert_close(sliced, run(None))
    if name in ("usual", "sum", "shifted", "capped", "own type", "metrics"):
        assert "once, a slice at a time" in str(sliced.handle)
    elif name in ROWWISE:
        assert "a slice at a time" in str(sliced.handle)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("kind", ["tied", "frozen"])
def test_learned_temperatures_and_second_backward_passes(exact, kind):
    def step(model):
        tokens, labels = batch()
        logits = model(tokens)
        loss = usual(logits, labels)
        loss.backward(retain_graph=True)
        (2 * loss + usual(logits / model.temperature, labels)).backward()
        return loss

    def run(options):
        return train(Model(torch.float64, **{kind: True}), None, options, steps=2, step=step)

    assert_close(run({"exact": exact}), run(None))


@pytest.mark.parametrize("exact", [True, False])
def test_a_gradient_penalty_differentiates_the_backward_pass(exact):
    def step(model):
        loss = loss_with(usual)(model)
        (gradient,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
        (loss + gradient.square().sum()).backward()
        return loss

    def run(options):
        return train(Model(torch.float64), None, options, steps=2, step=step)

    assert_close(run({"exact": exact, "activation_budget": 1}), run(None))


@pytest.mark.parametrize("exact", [True, False])
def test_a_batch_without_labels_has_no_gradient(exact):
    model = Model()
    megasel.selective_recompute(model, exact=exact)
    tokens, labels = batch()
    loss = usual(model(tokens), torch.full_like(labels, -100))
    loss.backward()
    assert loss.isnan()
    assert not model.head.weight.grad.any()


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


READERS = {
    "scalars": lambda logits: torch.tensor([logits.detach()[0, 0, n] for n in range(2)]),
    "numpy": lambda logits: torch.from_numpy(logits.detach().numpy()),
    "tolist": lambda logits: torch.tensor(logits.tolist()),
    "save": saved_and_loaded,
    "deepcopy": lambda logits: copy.deepcopy(logits.detach()),
    "dlpack": lambda logits: torch.from_dlpack(logits.detach()),
    "data": lambda logits: logits.data.topk(3).values,
    "softmax": lambda logits: logits.float().softmax(-1)[1, 2],
    "cat": lambda logits: torch.cat([logits, logits]),
    "inference": torch.inference_mode()(lambda logits: logits[0].to(torch.float64).sum(0)),
}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("length", [LENGTH, 4])
@pytest.mark.parametrize("name", READERS)
def test_logits_can_be_read_before_backward_and_after_the_weights_have_changed(name, length, exact):
    def run(options):
        model = Model()
        if options:
            megasel.selective_recompute(model, **options)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        results = []
        for reads_early in (True, False):
            tokens, labels = batch(length)
            logits = model(tokens)
            assert isinstance(logits, LazyTensor) == bool(options)
            loss = usual(logits, labels)
            if reads_early:
                results.append(READERS[name](logits).detach().clone())
            loss.backward()
            optimizer.step()
            results.append(READERS[name](logits).detach())
        return results

    tolerance = 0 if exact else 1e-3
    torch.testing.assert_close(run({"exact": exact}), run(None), rtol=tolerance, atol=tolerance)


def assign_data(buffer, tensor):
    buffer.data = tensor


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("share", [assign_data, torch.Tensor.set_])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:, 3:], lambda x: x.softmax(-1)])
def test_a_buffer_that_takes_the_logits_memory_keeps_their_values(part, share, exact):
    def run(options):
        model = Model(torch.float64)
        if options:
            megasel.selective_recompute(model, **options)
        tokens, labels = batch()
        logits = model(tokens)
        buffer = torch.empty(0, dtype=torch.float64)
        share(buffer, part(logits.detach()))
        early = buffer.clone()
        usual(logits, labels).backward()
        return early, buffer, model.head.weight.grad

    tolerance = 0 if exact else 1e-12
    torch.testing.assert_close(run({"exact": exact}), run(None), rtol=0, atol=tolerance)


def test_cpp_code_gets_an_error_until_the_logits_have_memory():
    model = Model()
    tokens, _ = batch()
    plain = model(tokens).detach()
    megasel.selective_recompute(model)
    logits = model(tokens).detach()
    message = "lazy_logits=False" if torch.backends.cuda.is_built() else "Cannot access data"
    with pytest.raises(RuntimeError, match=message):
        torch.utils.dlpack.to_dlpack(logits)
    logits.data_ptr()
    assert torch.equal(torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)), plain)


def test_logits_print_as_plain_ones_do():
    model = Model()
    tokens, _ = batch()
    plain = str(model(tokens).detach())
    megasel.selective_recompute(model)
    assert str(model(tokens).detach()) == plain


def test_sliced_logits_are_not_computed_from_changed_weights():
    model = Model()
    megasel.selective_recompute(model, exact=False)
    logits = model(batch()[0])
    with torch.no_grad():
        model.head.weight += 1
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        logits.argmax(-1)


@pytest.mark.parametrize("name", ["usual", "shifted", "capped", "z-loss", "log-probabilities"])
def test_the_allocator_sees_one_copy_of_the_logits_or_none(name):
    def copies(options):
        model = Model(torch.bfloat16)
        if options:
            megasel.selective_recompute(model, **options)
        with closing(MemoryMeter(torch.device("cpu"))) as meter, meter.record() as memory:
            loss = loss_with(LOSSES[name], length=400)(model)
            loss.backward()
        logit_bytes = ROWS * 400 * VOCAB * 2
        assert memory.live_bytes < 0.1 * logit_bytes
        return memory.peak_bytes / logit_bytes

    assert copies(None) > 2.9
    assert copies({"exact": True}) < 1.3
    assert copies({"exact": False}) < 0.45


def test_a_wide_layer_that_feeds_blocks_is_no_output_layer():
    def build():
        torch.manual_seed(0)
        towers = [nn.Sequential(*(Block(lambda _, h: h) for _ in range(2))) for _ in range(2)]
        return nn.Sequential(towers[0], nn.Linear(16, 64), nn.Unflatten(1, (4, 16)), towers[1])

    kinds = []

    def loss_of(model):
        with model[1].register_forward_hook(lambda *call: kinds.append(type(call[-1]))):
            return model(torch.randn(40, 16)).square().mean()

    assert both(build, loss_of, steps=3).is_planned
    assert [kind is torch.Tensor for kind in kinds[3:]] == [False, True, True]


def test_the_hidden_state_may_change_after_a_frozen_output_layer():
    def step(model):
        tokens, labels = batch()
        hidden = model.blocks(model.embedding(tokens))
        logits = model.head(hidden)
        hidden += 1
        loss = usual(logits, labels)
        loss.backward()
        return loss + logits.max()

    both(lambda: Model(frozen=True), None, steps=2, step=step)


def test_lazy_logits_can_be_turned_off():
    model = Model()
    megasel.selective_recompute(model, lazy_logits=False)
    assert type(model(batch()[0])) is torch.Tensor
