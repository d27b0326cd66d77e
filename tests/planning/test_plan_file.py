"""Plan files: old ones still open, new ones read back, and mistakes are named."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megasel.errors import UserError
from megasel.planning.plan_file import read_plan, write_plan
from megasel.recompute.plan import Choice, LayerPlan, Plan
from tests.ranks import pretrain
from tests.steps import PP2, SELECTIVE, TINY

VERSION_1 = Path(__file__).with_name("plan-v1.json")
DOCUMENT = json.loads(VERSION_1.read_text())
OPS, SHAPE = DOCUMENT["ops"], DOCUMENT["shape"]
FIRST = LayerPlan(
    {
        "attn.norm": Choice.RECOMPUTE,
        "mlp.norm": Choice.RECOMPUTE_OUTPUT,
        "mlp.act": Choice.RECOMPUTE,
    }
)
EXPECTED = Plan((FIRST, FIRST, LayerPlan.of(["attn.qkv"]), LayerPlan()), (3, 1))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("plans") / "a plán.json"


def read(path, document):
    path.write_text(json.dumps(document))
    return read_plan(str(path), [OPS] * 4, SHAPE)


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_version_1_opens_however_an_editor_saved_it(path, encoding):
    path.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert read_plan(str(path), [OPS] * 4, SHAPE) == EXPECTED


def test_a_written_plan_has_the_text_of_version_1(path):
    write_plan(str(path), EXPECTED, OPS, SHAPE, stages=2)
    assert path.read_text() == VERSION_1.read_text()


def test_only_a_recomputed_op_can_keep_its_internals(path):
    entry = {"layers": "0-3", "recompute": ["mlp.act"], "keep_internals": ["mlp.norm"]}
    plan = read(path, DOCUMENT | {"layers": [entry]})
    assert plan.layers[0] == LayerPlan({"mlp.act": Choice.RECOMPUTE, "mlp.norm": Choice.KEEP})


choices = st.dictionaries(st.sampled_from(OPS), st.sampled_from(Choice))


@given(st.lists(st.builds(LayerPlan, choices), min_size=1, max_size=6))
def test_a_plan_survives_the_round_trip(path, layers):
    plan = Plan(tuple(layers), (len(layers),))
    write_plan(str(path), plan, OPS, SHAPE, stages=len(plan.split))
    assert read_plan(str(path), [OPS] * len(layers), SHAPE) == plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, "not a megasel plan"),
        ({"shape": SHAPE | {"hidden-size": 64}}, r"made for --hidden-size 64 \(now 32\)"),
        ({"split": [1, 1]}, "add up to 4"),
        ({"stages": -2}, "stages must be at least 1"),
        ({"stages": 10**30}, '"stages" must divide the chunks'),
        ({"layer": []}, "unknown key 'layer'"),
        ({"layers": [{"layers": "2-4"}]}, "within 0-3"),
        ({"layers": [{"layers": "0-1"}, {"layers": 1}]}, "layer 1 is listed twice"),
        ({"layers": [{"layers": 0, "recompute": ["mlp.atc"]}]}, "did you mean mlp.act"),
        ({"layers": [{"layers": 0, "recompute": "mlp.act"}]}, "as a list"),
    ],
)
def test_mistakes_are_named(path, change, message):
    with pytest.raises(UserError, match=message):
        read(path, DOCUMENT | change)


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["layers", "recompute", "num-layers"]), inner)
    ),
    max_leaves=6,
)


@given(st.sampled_from(list(DOCUMENT)), junk)
def test_any_value_gives_a_plan_or_a_user_error(path, key, value):
    with contextlib.suppress(UserError):
        assert len(read(path, DOCUMENT | {key: value}).layers) == 4


def test_training_uses_the_plan_and_split_that_it_saved(tmp_path):
    flags, saved = TINY + PP2 + "--train-iters 1 ", tmp_path / "plan.json"
    first = pretrain(
        flags + SELECTIVE + f"--pipeline-layer-split 1,3 --save-recompute-plan {saved}", 2
    )
    again = pretrain(flags + f"--recompute-plan {saved}", 2)
    for key in ("loss", "activation_bytes", "predicted_peak_bytes"):
        assert again.column(key) == first.column(key)


def test_a_group_may_not_cross_stages(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(
        json.dumps(DOCUMENT | {"layers": [{"layers": 2, "recompute": ["mlp.residual"]}]})
    )
    run = pretrain(TINY + PP2 + f"--recompute-plan {path}", 2, check=False)
    assert run.statuses == [2, 2]
    assert "layer 2 ends a pipeline chunk" in run.outputs[1]
