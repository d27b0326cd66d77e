"""What a developer may add to the layer: each either trains right or stops the start by name."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megasel.cli.main import main
from megasel.config.reading import parse_config
from megasel.costs import parts
from megasel.errors import UserError
from megasel.model import gpt
from megasel.model.layer import ParallelTransformerLayer as Layer
from megasel.planning.job import make_planner, trace_model
from megasel.training.optimizer import Optimizer
from tests.ranks import pretrain, words
from tests.steps import PP2, SELECTIVE, SHARDED, SP, TINY, TP2

BUILD, RUN = Layer.__init__, Layer.run


def under_autocast(function):
    return torch.autocast("cpu", torch.bfloat16)(function)


def twice(tape, x):
    return tape.op("new", torch.sin, tape.op("new", torch.cos, x))


def captures(tape, x):
    h = tape.op("first", torch.sin, x)
    return tape.op("new", lambda x: x * h, x)


def returns_an_earlier_output(tape, x):
    h = tape.op("first", torch.sin, x)
    tape.op("new", torch.cos, h)
    return h


MISTAKES = {
    "after op new, the layer runs aten.add.Tensor outside the tape": (
        lambda tape, x: x + tape.op("new", torch.sin, x)
    ),
    "op new draws from torch's generator": lambda tape, x: tape.op("new", F.dropout, x),
    "op new draws from torch's generator.*randn": (
        lambda tape, x: tape.op("new", lambda x: x + torch.randn_like(x), x)
    ),
    "op new must return one tensor": lambda tape, x: tape.op("new", lambda x: [x + 1, x * 2], x)[0],
    "op new must return one tensor, or": lambda tape, x: tape.op("new", lambda x: (x + 1, 2), x)[0],
    "op new must return .* a plain tuple": lambda tape, x: tape.op("new", torch.sort, x)[0],
    "op new returns two views": lambda tape, x: tape.op("new", lambda x: (x + 1).chunk(2), x)[0],
    "op new returns its input or": lambda tape, x: tape.op("new", lambda x: (x + 1, x), x)[0],
    "after op new, the layer returns a later output": (
        lambda tape, x: tape.op("new", lambda x: (x + 1, x * 2), x)[1]
    ),
    "op new runs under autocast": lambda tape, x: tape.op("new", under_autocast(torch.sin), x),
    "op new runs under autocast, which": under_autocast(lambda t, x: t.op("new", torch.sin, x)),
    "op new changes an input": lambda tape, x: tape.op("new", lambda x: x.mul_(2) + 1, x),
    "op new returns its input": lambda tape, x: tape.op("new", lambda x: x.view(x.shape), x),
    "op new has a float as an input": lambda tape, x: tape.op("new", torch.mul, x, 2.0),
    "op new fails on meta tensors": lambda tape, x: tape.op("new", lambda x: x * x.sum().item(), x),
    "after op new, the layer returns torch.float64": lambda t, x: t.op(
        "new", torch.Tensor.double, x
    ),
    "op new comes twice": twice,
    "op new reads first, which is not among its inputs": captures,
    "op new calls the op inner": lambda t, x: t.op("new", lambda x: t.op("inner", torch.sin, x), x),
    "after op new, the layer does not return": returns_an_earlier_output,
}


def trace(flags=""):
    return trace_model(parse_config(words(TINY + flags), 2), 101, "cpu")


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_with_the_ops_name(monkeypatch, message):
    def run(layer, tape, x, batch):
        x = RUN(layer, tape, x, batch)
        return MISTAKES[message](tape, x) if layer.index == 2 else x

    monkeypatch.setattr(Layer, "run", run)
    with pytest.raises(UserError, match=message):
        trace()


def test_a_mistake_that_only_evaluation_meets_is_refused_too(monkeypatch):
    def run(layer, tape, x, batch):
        x = RUN(layer, tape, x, batch)
        return x if layer.training else x * 2

    monkeypatch.setattr(Layer, "run", run)
    with pytest.raises(UserError, match="outside the tape"):
        trace()


def with_weight(shape):
    def build(layer, *arguments):
        BUILD(layer, *arguments)
        layer.new = nn.Parameter(torch.empty(shape))

    return build


def test_a_weight_that_could_not_be_trained_is_refused(monkeypatch):
    monkeypatch.setattr(Layer, "__init__", with_weight((1,)))
    with pytest.raises(UserError, match="the weight new gets no gradient"):
        trace()
    monkeypatch.setattr(Layer, "__init__", with_weight(()))
    with pytest.raises(UserError, match="the weight new is a scalar"):
        trace()


def test_a_buffer_and_a_weight_of_the_local_width_are_refused(monkeypatch):
    def with_buffer(layer, *arguments):
        BUILD(layer, *arguments)
        layer.register_buffer("half_", torch.full((32,), 0.5))

    def with_local_width(layer, *arguments):
        BUILD(layer, *arguments)
        layer.new = nn.Parameter(torch.empty(len(layer.fc1.weight)))

    for build, message in ((with_buffer, "half_ would lose"), (with_local_width, "new depends on")):
        monkeypatch.setattr(Layer, "__init__", build)
        with pytest.raises(UserError, match=message):
            trace(TP2)


def test_each_layer_is_checked_and_told_apart_by_what_its_ops_do(monkeypatch):
    def adding(function):
        return lambda s, tape, x, batch: tape.op(
            "new", partial(function, s.index), RUN(s, tape, x, batch)
        )

    monkeypatch.setattr(Layer, "run", adding(lambda n, x: x.sin().cos() if n == 2 else x * (n + 2)))
    assert list(trace().distinct) == ["embedding", 0, 2, "head"]
    monkeypatch.setattr(Layer, "run", adding(lambda n, x: F.dropout(x.sin(), 0.1 * n)))
    with pytest.raises(UserError, match="op new draws"):
        trace()


def test_layers_that_read_different_outputs_of_an_op_are_told_apart(monkeypatch):
    def run(layer, tape, x, batch):
        pair = tape.op("pair", lambda x: (x.exp(), x * 2), RUN(layer, tape, x, batch))
        return tape.op("new", torch.sin, pair[layer.index // 2])

    monkeypatch.setattr(Layer, "run", run)
    assert list(trace().distinct) == ["embedding", 0, 2, "head"]


def test_a_replicated_weight_inside_a_parallel_op_is_refused_under_tensor_parallelism(monkeypatch):
    def build(layer, *arguments):
        with_weight((1,))(layer, *arguments)
        layer.fc1.register_forward_hook(lambda _module, _inputs, h: h * layer.new)

    monkeypatch.setattr(Layer, "__init__", build)
    assert not trace().partial_gradients
    with pytest.raises(UserError, match=r"op mlp\.fc1: .* the replicated weight new"):
        trace(TP2)


def add_outside_the_tape():
    Layer.run = lambda layer, tape, x, batch: x + RUN(layer, tape, x, batch)


def test_a_mistake_stops_every_rank_at_the_start():
    run = pretrain(TINY + PP2 + SELECTIVE, 2, check=False, prepare=add_outside_the_tape)
    assert run.statuses == [2, 2]
    assert all("after op mlp.residual" in text and "Traceback" not in text for text in run.outputs)


def add_three_ops():
    """On every second layer: a norm on the heads, a 3-D weight, and a weight as an op's input."""

    def build(layer, context, index, *rest):
        BUILD(layer, context, index, *rest)
        if index % 2:
            layer.head_norm = nn.RMSNorm(context.model.head_size)
            layer.mix = nn.Parameter(torch.empty(4, 8, 8))
            layer.shift = nn.Parameter(torch.empty(32))

    def run(layer, tape, x, batch):
        if layer.index % 2 == 0:
            return RUN(layer, tape, x, batch)

        def mix(x):
            return x + torch.einsum("tgi,gio->tgo", x.view(-1, 4, 8), layer.mix).reshape(x.shape)

        def attend(tape, qkv, *rest):
            qkv = tape.op("attn.head_norm", layer.head_norm, qkv.view(-1, 8)).view(qkv.shape)
            return attention(tape, qkv, *rest)

        attention, layer.attention = layer.attention, attend
        x = tape.op("shift", torch.add, tape.op("mix", mix, x), layer.shift)
        x = RUN(layer, tape, x, batch)
        layer.attention = attention
        return x

    Layer.__init__, Layer.run = build, run


def without_summing():
    add_three_ops()
    parts.partial_gradients = lambda *_: set()


def without_training_3d_weights():
    add_three_ops()
    build = Optimizer.__init__
    Optimizer.__init__ = lambda self, weights, *rest: build(
        self, [weight for weight in weights if weight.local.dim() < 3], *rest
    )


FLAGS = f"{TINY} --fp64 --seq-length 16 --global-batch-size 4 --train-iters 4 --lr 0.01 "


def numbers(run):
    return [row[key] for row in run.metrics for key in ("loss", "grad_norm")]


@pytest.fixture(scope="module")
def plain():
    return numbers(pretrain(FLAGS, prepare=add_three_ops))


@pytest.mark.parametrize("layout", [TP2, TP2 + SP, SHARDED, PP2 + "--pipeline-layer-split auto"])
def test_new_weights_get_the_same_gradients_under_every_layout(plain, layout):
    run = pretrain(FLAGS + layout + SELECTIVE, 2, prepare=add_three_ops)
    assert numbers(run) == pytest.approx(plain, rel=1e-9)


def test_zero_centred_gains_leave_another_kind_of_norm_alone(plain):
    run = pretrain(FLAGS + "--apply-layernorm-1p", prepare=add_three_ops)
    assert numbers(run) == pytest.approx(plain, rel=1e-9)


def test_controls_an_unsummed_gradient_and_an_untrained_weight_show(plain):
    assert numbers(pretrain(FLAGS + TP2, 2, prepare=without_summing)) != pytest.approx(plain, 1e-7)
    untrained = numbers(pretrain(FLAGS, prepare=without_training_3d_weights))
    assert untrained[:2] == plain[:2]
    assert untrained[2:] != pytest.approx(plain[2:], rel=1e-7)


def test_layers_that_differ_are_planned_saved_and_resumed(plain, tmp_path):
    flags, plan = f"{FLAGS} --save {tmp_path} --load {tmp_path} ", tmp_path / "plan.json"
    first = pretrain(
        f"{flags} --activation-budget 0.2 --exit-interval 2 --save-recompute-plan {plan}",
        prepare=add_three_ops,
    )
    assert "Ops of one layer (layers 1,3)" in first.output
    assert any("attn.head_norm" in e["recompute"] for e in json.loads(plan.read_text())["layers"])
    second = pretrain(f"{flags} --recompute-plan {plan} --recompute-verify", prepare=add_three_ops)
    assert numbers(first) + numbers(second) == plain
    row = first.metrics[1]
    assert row["peak_bytes"] == pytest.approx(row["predicted_peak_bytes"], rel=0.01)


def test_each_kind_of_layer_is_traced_once(monkeypatch):
    monkeypatch.setattr(Layer, "__init__", BUILD)
    monkeypatch.setattr(Layer, "run", RUN)
    add_three_ops()
    graphs = trace(TP2)
    assert list(graphs.distinct) == ["embedding", 0, 1, "head"]
    assert graphs.partial_gradients == {f"layers.{n}.head_norm.weight" for n in (1, 3)}
    config = parse_config(words(TINY + TP2 + "--recompute-granularity full"), 2)
    replayed = [layer.replayed for layer in make_planner(config, graphs, "cpu").predict().layers]
    assert ["mix" in ops for ops in replayed] == [False, True, False, True]


def test_export_does_not_drop_a_weight_that_it_has_no_name_for(tmp_path, capsys):
    pretrain(f"{FLAGS} --train-iters 1 --save {tmp_path}", prepare=add_three_ops)
    assert main(words(f"export --load {tmp_path} --output {tmp_path}/model")) == 2
    assert "has no place for layers.1.head_norm.weight" in capsys.readouterr().err


def sort_channels(x):
    values, order = x.sort(dim=-1)
    return values, order


def add_an_op_with_two_outputs():
    """The example of docs/extending.md. One output is a float tensor, and the other an index."""

    def run(layer, tape, x, batch):
        h, order = tape.op("sort", sort_channels, x)
        h = tape.op("sort.scan", lambda h: h.cumsum(-1).tanh(), h)
        x = tape.op("sort.undo", lambda x, order, h: x.scatter_add(-1, order, h), x, order, h)
        del h, order
        return RUN(layer, tape, x, batch)

    Layer.run = run


class GatedLayer(nn.Module):
    """The example of docs/extending.md: a layer without attention, with a two-output op."""

    def __init__(self, context, index, recompute):
        super().__init__()
        self.index = index
        self.recompute = recompute
        width = context.model.hidden_size
        self.up = nn.Parameter(torch.empty(4 * width, width))
        self.gate = nn.Parameter(torch.empty(4 * width, width))
        self.down = nn.Parameter(torch.empty(width, 4 * width))

    def forward(self, x, batch):
        return self.run(self.recompute.tape(self, self.index), x, batch)

    def run(self, tape, x, batch):
        h, gate = tape.op("gated.project", self.project, x)
        h = tape.op("gated.mix", torch.mul, h, gate)
        del gate
        return tape.op("gated.residual", self.residual, x, h)

    def project(self, x):
        return F.linear(x, self.up), F.linear(x, self.gate).sigmoid()

    def residual(self, x, h):
        return x + F.linear(h, self.down)


def add_a_second_kind_of_layer():
    def make_layer(context, index, recompute, *rest):
        if index % 2:
            return GatedLayer(context, index, recompute)
        return Layer(context, index, recompute, *rest)

    gpt.ParallelTransformerLayer = make_layer


@pytest.mark.parametrize(
    ("extension", "new_op"),
    [(add_an_op_with_two_outputs, "sort"), (add_a_second_kind_of_layer, "gated.project")],
)
def test_an_extension_trains_exactly_and_peaks_as_predicted(extension, new_op, tmp_path):
    flags = f"{TINY} --global-batch-size 4 --train-iters 3 --lr 0.01 "
    plan_file = tmp_path / "plan.json"
    budget = f"--activation-budget 0.12 --recompute-verify --save-recompute-plan {plan_file}"
    plain = pretrain(flags, prepare=extension)
    planned = pretrain(flags + budget, prepare=extension)

    entries = json.loads(plan_file.read_text())["layers"]
    assert any(new_op in entry["recompute"] for entry in entries)
    assert numbers(planned) == numbers(plain)
    (kept,) = planned.metrics[0]["activation_bytes"]
    (kept_without_a_plan,) = plain.metrics[0]["activation_bytes"]
    assert kept <= 0.12 * kept_without_a_plan
    for run in (plain, planned):
        row = run.metrics[1]
        assert row["peak_bytes"] == pytest.approx(row["predicted_peak_bytes"], rel=0.01)


@pytest.mark.parametrize("layout", [TP2 + SP, PP2 + "--pipeline-layer-split auto"])
def test_a_second_kind_of_layer_trains_alike_on_several_ranks(layout):
    one_rank = pretrain(FLAGS, prepare=add_a_second_kind_of_layer)
    run = pretrain(FLAGS + layout + SELECTIVE, 2, prepare=add_a_second_kind_of_layer)
    assert numbers(run) == pytest.approx(numbers(one_rank), rel=1e-9)
