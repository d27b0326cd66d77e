"""Saving and loading a mixture of experts with the real command, and with dropout on."""

import os
import shutil
from unittest.mock import patch

import pytest
import torch

from megasel.checkpoint.manifest import read_manifest
from megasel.training.routing import Routers
from tests.checkpoint.runs import (
    MOCK,
    assert_same_run,
    checkpoint,
    copy_run,
    history,
    into,
    refusal,
    succeeded,
    tensors_in,
    train,
    train_each,
)
from tests.checkpoint.test_format import FLAGS as RELEASED_FLAGS
from tests.checkpoint.test_format import FORMATS, VERSIONS
from tests.checkpoint.test_inheritance import RESTARTED
from tests.experts.models import EP2, EP4, ETP1, EVERYTHING
from tests.ranks import read_metrics, warnings_in
from tests.steps import SHARDED, SP, TP2, ZERO3

FLAGS = MOCK + EVERYTHING + "--num-layers 2 --moe-layer-freq [0,1] --train-iters 4 --fp64 "
FLAGS += "--micro-batch-size 1 "
SAVED_LAYOUT = EP2 + TP2 + SP
ONLY_LOAD = "--mock-data --distributed-backend gloo --load "
ROUTER_KEYS = ("seq_load_balancing_loss", "z_loss", "expert_imbalance")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A whole run at EP 2 x ETP 2, whose checkpoint of iteration 2 was written asynchronously."""
    folder = tmp_path_factory.mktemp("unbroken")
    flags = FLAGS + SAVED_LAYOUT + into(folder) + "--save-interval 2 --async-save"
    succeeded(*train_each(4, [flags]))
    return folder


def figures(rows):
    return [row[key] for row in rows for key in ("loss", "grad_norm", *ROUTER_KEYS)]


def as_unbroken(unbroken):
    return pytest.approx(figures(read_metrics(unbroken / "metrics.jsonl")[2:]), rel=1e-9, abs=0)


def test_a_resume_has_the_same_bits_and_another_layout_the_same_run(unbroken, tmp_path):
    same = copy_run(unbroken, tmp_path / "same", through=2)
    layouts = {"ep4": EP4, "etp1": EP2 + TP2 + SP + ETP1 + SHARDED, "zero3": EP2 + ZERO3}
    jobs = [FLAGS + SAVED_LAYOUT + into(same)]
    for name, layout in layouts.items():
        jobs.append(f"{FLAGS} {layout} --load {checkpoint(unbroken, 2)} --save {tmp_path / name}")
    # torch caches device meshes, whose groups an earlier job in the process would have destroyed.
    _, *others = map(succeeded, train_each(4, jobs, isolated=True))

    assert_same_run(same, unbroken)
    final = tensors_in(checkpoint(unbroken, 4))
    for name, run in zip(layouts, others, strict=True):
        assert not warnings_in(run.output)
        assert figures(run.metrics) == as_unbroken(unbroken), name
        tensors = tensors_in(checkpoint(tmp_path / name, 4))
        torch.testing.assert_close(tensors, final, rtol=0, atol=1e-9)
    assert "(experts: EP 2, TP 1, DP 2)" in others[1].output


def test_control_a_lost_bias_changes_the_run(unbroken):
    collect = Routers.collect

    def forget_biases(routers, microbatches):
        for router in routers._routers.values():
            router.bias.zero_()
        return collect(routers, microbatches)

    def fault():
        return patch.object(Routers, "collect", forget_biases)

    run = train(f"{FLAGS} --load {checkpoint(unbroken, 2)}", fault)
    assert figures(run.metrics) != as_unbroken(unbroken)


def test_load_alone_brings_the_experts_and_their_losses(unbroken):
    run = train(f"{ONLY_LOAD} {checkpoint(unbroken, 2)}")
    assert figures(run.metrics) == as_unbroken(unbroken)
    assert not warnings_in(run.output)
    assert "has no effect" not in run.output
    for flag in "--num-experts 8", "seq_aux_loss --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01":
        assert flag in run.output


def test_a_flag_is_refused_if_the_experts_come_from_the_checkpoint(unbroken):
    message = refusal(f"{ONLY_LOAD} {unbroken} --moe-expert-capacity-factor 1")
    assert "does not support a capacity" in message


@pytest.mark.parametrize(
    "change",
    [
        "--num-experts 4",
        "--num-experts 0",
        "--moe-ffn-hidden-size 32",
        "--moe-layer-freq 1",
        "--moe-shared-expert-intermediate-size 8",
        "--moe-shared-expert-gate false",
        "--moe-router-enable-expert-bias false",
    ],
)
def test_another_shape_is_refused(unbroken, change):
    message = refusal(f"{ONLY_LOAD} {unbroken} {change}")
    assert "holds a model of another shape" in message
    assert f"{change.split()[0]} was " in message


def test_another_router_or_loss_is_warned_of(unbroken):
    changes = "--moe-router-topk 2 --moe-aux-loss-coeff 0.2"
    run = train(f"{ONLY_LOAD} {checkpoint(unbroken, 2)} {changes}")
    router, loss = warnings_in(run.output)
    assert "--moe-router-topk was 3 and is now 2" in router
    assert "--moe-aux-loss-coeff was 0.1 and is now 0.2" in loss
    assert figures(run.metrics) != as_unbroken(unbroken)


@pytest.mark.parametrize("model", ["--moe-router-topk 4", "--num-experts 4"])
def test_a_restarted_job_knows_its_own_run(model, tmp_path):
    flags = f"{MOCK} {model} --moe-layer-recompute --exit-interval 1 --save {tmp_path} "
    flags += f"--metrics-file {tmp_path}/metrics.jsonl"
    train(flags)
    with patch.dict(os.environ, RESTARTED):
        train(flags)
    assert [row["iteration"] for row in history(tmp_path)] == [1, 2]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_of_a_release_hears_nothing_of_experts(version, tmp_path):
    folder = shutil.copytree(FORMATS / f"v{version}", tmp_path / "run")
    plain = train(f"{RELEASED_FLAGS} --load {folder}")
    output = plain.output.replace(str(folder), "")
    assert "moe" not in output
    assert "expert" not in output

    # The releases ignored these flags, so a run may have had them all along.
    ignored = "--moe-router-topk 4 --moe-aux-loss-coeff 0.01 --moe-expert-capacity-factor 1"
    run = train(f"{RELEASED_FLAGS} {ignored} --load {folder} --save {folder}")
    assert not warnings_in(run.output)
    assert run.column("loss") == plain.column("loss")
    assert read_manifest(checkpoint(folder, 5)).model == read_manifest(checkpoint(folder, 2)).model
