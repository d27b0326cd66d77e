"""Mixtures of experts on CUDA: their waits, their NCCL calls, their peaks and their numbers."""

import json
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from megasel.device.grouped import GroupedMatmuls
from megasel.device.kernels import Kernels
from tests.experts.models import EP2, EP4, ETP1, EVERYTHING, MIXTRAL
from tests.gpu.shapes import EXACT, GPU, SHAPE
from tests.gpu.test_nccl import FULL, MODEL, Call, on_any_gpus, stuck_calls, train_and_evaluate
from tests.gpu.test_trainer import recipe
from tests.ranks import pretrain
from tests.steps import (
    PP2,
    SELECTIVE,
    SHARDED,
    SP,
    TP2,
    ZERO3,
    Case,
    V,
    identical,
    reader_for,
    take_steps,
    with_trainers,
)

pytestmark = pytest.mark.gpu


def uncompiled():
    return Kernels("cuda", grouped=GroupedMatmuls(has_kernel=True))


def collapse_on_the_null_gpu(*_):
    """Have every rank report that all its slots go to the first expert."""

    def all_in_the_first(experts, bounds, **_options):
        ends = torch.tensor([0] + [len(experts)] * (len(bounds) - 1), dtype=torch.int32)
        return ends.to(experts.device, non_blocking=True)

    torch.searchsorted = all_in_the_first


def waits_and_grouped_matmuls(trainer, _case):
    """Count them in the passes of one step."""
    with reader_for(trainer) as reader:
        trainer.step(reader.read(0))
        microbatches = reader.read(8).microbatches(1.0, per_token=False)
    torch.cuda.set_sync_debug_mode("warn")
    with (
        warnings.catch_warnings(record=True) as caught,
        patch.object(F, "grouped_mm", side_effect=F.grouped_mm) as grouped,
    ):
        warnings.simplefilter("always")
        trainer._stage.train(microbatches)
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(each.message) for each in caught), grouped.call_count


def test_a_layer_waits_once_for_the_gpu_even_if_it_is_recomputed():
    case = Case(GPU + MIXTRAL + "--bf16" + FULL + EP2, kernels=uncompiled)
    if torch.cuda.device_count() < 2:
        case.flags = case.flags.replace(EP2, " ")
    ranks = min(2, torch.cuda.device_count())
    (by_rank,) = with_trainers(ranks, waits_and_grouped_matmuls, [case])
    layer_passes = 4 * 4 // ranks
    for waits, grouped_matmuls in by_rank:
        assert waits == layer_passes
        assert grouped_matmuls >= 7 * layer_passes


@pytest.mark.null_gpu
def test_the_calls_match_up_when_one_rank_gets_all_tokens(tmp_path):
    layouts = [EP4 + FULL, EP2 + ZERO3 + FULL, EP2 + PP2 + V + SHARDED, EP2 + TP2 + SP + ETP1]
    flags = f"{MODEL} {EVERYTHING} --moe-layer-freq 3 --global-batch-size 16 "
    cases = [
        Case(flags + layout, kernels=uncompiled, prepare=collapse_on_the_null_gpu)
        for layout in layouts
    ]
    with_trainers(4, train_and_evaluate, cases, environment={"NULL_GPU_NCCL_LOG": str(tmp_path)})
    logs = [(tmp_path / f"{rank}.jsonl").read_text().splitlines() for rank in range(4)]
    assert stuck_calls([[Call(**json.loads(line)) for line in log] for log in logs]) == []


@pytest.mark.null_gpu
def test_the_recipe_peaks_as_predicted_under_a_collapsed_router():
    """This is an eighth of the recipe's layers, on an eighth of its ranks."""
    flags = "--num-layers 6 --global-batch-size 4 --memory-budget 50GiB --train-iters 4" + EP2
    run = pretrain(recipe("qwen3-30b-a3b", flags), 2, prepare=collapse_on_the_null_gpu, timeout=540)
    for row in run.metrics[1:]:
        assert row["predicted_peak_bytes"] == pytest.approx(row["peak_bytes"], rel=0.01)
        assert max(row["peak_reserved_bytes"]) <= row["memory_budget_bytes"]


@pytest.mark.real_gpu
def test_every_plan_gives_the_same_bits():
    modes = ["", SELECTIVE + "--recompute-verify", FULL, "--seed 1"]
    plain, *planned, other_seed = take_steps(1, [EXACT + MIXTRAL + mode for mode in modes])
    assert all(identical(steps, plain) for steps in planned)
    assert not identical(other_seed, plain)


@pytest.mark.real_gpu
def test_the_gpus_give_the_cpus_run():
    """Every token takes all experts, so that no rounding can change a choice."""
    model = MIXTRAL + "--moe-router-topk 8 --hidden-dropout 0 --attention-dropout 0 "
    (cpu,) = take_steps(1, [SHAPE + model])
    (alone,) = take_steps(1, [GPU + model + "--bf16"])
    (divided,) = take_steps(2, [GPU + model + "--bf16" + EP2], environment=on_any_gpus(2))
    for gpu in alone, divided:
        assert gpu.losses == pytest.approx(cpu.losses, rel=2e-3)
        for name, gradient in cpu.gradients.items():
            if ".experts." in name:
                assert (gpu.gradients[name] - gradient).norm() < 0.03 * gradient.norm(), name
