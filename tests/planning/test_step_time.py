"""The time model, against others' measurements and against what its parts must give."""

import random
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.published import Predictor, fit, korthikanti_runs
from megasel.config.reading import parse_config
from megasel.costs.hardware import FITTED, KNOWN, FittedConstants
from megasel.costs.machine import Machine, Rates
from megasel.planning.target import Target
from megasel.search.estimates import Detail, Estimator, least_seconds

LLAMA = (
    "--mock-data --bf16 --swiglu --normalization RMSNorm --position-embedding-type rope "
    "--disable-bias-linear --untie-embeddings-and-output-weights --attention-dropout 0 "
    "--hidden-dropout 0 --num-layers 40 --hidden-size 5120 --num-attention-heads 40 "
    "--ffn-hidden-size 13824 --vocab-size 128000 --seq-length 8192 --global-batch-size 512 "
    "--micro-batch-size 1 "
)
TP, PP = " --tensor-model-parallel-size ", " --pipeline-model-parallel-size "
SP, SHARDING = " --sequence-parallel", " --data-parallel-sharding-strategy "
# Hagemann et al. 2023 (arXiv 2311.05585): a step's seconds on 64 A100s, with their own trainer.
# By tensor size, pipeline size and sequence parallelism. The constants were fitted to these too.
ALEPH_ALPHA = {
    (2, 2, True): 34.84,
    (4, 1, True): 36.99,
    (4, 4, True): 40.824,
    (8, 1, True): 46.371,
    (8, 1, False): 51.033,
    (8, 2, True): 49.956,
}


def config_of(flags, ranks=64):
    return parse_config(flags.split(), ranks)


@pytest.fixture(scope="module")
def a100():
    return Target.of(config_of(LLAMA), 128000, KNOWN["A100"], gpus_per_node=8)


def by_kind(target, flags, ranks=64):
    prediction = target.planner(config_of(LLAMA + flags, ranks)).predict()
    assert sum(prediction.seconds_by_kind.values()) == pytest.approx(prediction.step_seconds)
    return prediction.seconds_by_kind


def test_a_published_sweep_is_met_and_ranked(a100):
    predicted = {
        (tp, pp, sp): sum(by_kind(a100, f"{TP}{tp}{PP}{pp}{SP * sp}{SHARDING}optim").values())
        for tp, pp, sp in ALEPH_ALPHA
    }
    errors = [abs(predicted[layout] / seconds - 1) for layout, seconds in ALEPH_ALPHA.items()]
    assert fmean(errors) < 0.06
    assert max(errors) < 0.15
    assert min(predicted, key=predicted.get) == min(ALEPH_ALPHA, key=ALEPH_ALPHA.get)
    assert predicted[8, 1, True] < predicted[8, 1, False]


def test_two_tensor_ranks_in_a_pipeline_beat_four_without_on_128_gpus(a100):
    """The closest call in that paper's sweeps: it measured 18.41 s and 21.359 s."""
    first, second = (
        sum(by_kind(a100, f"{sizes}{SHARDING}optim", ranks=128).values())
        for sizes in (f"{TP}2{PP}2", f"{TP}4")
    )
    assert first < second


def test_a_published_run_on_another_gpu_is_met():
    """MosaicML's llm-foundry benchmarks: MPT-13B on 32 A100s of 40 GB."""
    config = config_of(
        "--mock-data --bf16 --grad-reduce-in-bf16 --num-layers 40 --hidden-size 5120 "
        "--num-attention-heads 40 --seq-length 2048 --micro-batch-size 14 --global-batch-size 448 "
        "--attention-dropout 0 --hidden-dropout 0 --recompute-granularity full --vocab-size 50368"
        f"{SHARDING}optim_grads_params",
        ranks=32,
    )
    target = Target.of(config, 50368, KNOWN["A100-40GB"], gpus_per_node=8)
    assert target.planner(config).predict().step_seconds == pytest.approx(14.348, rel=0.1)


def test_wide_gpts_with_unfused_attention_are_met():
    """All eight estimates are too slow, and the 1T's under `core_attn` most, by 18%."""
    *others, worst = sorted(abs(Predictor().errors(list(korthikanti_runs()), FITTED)))
    assert max(others) < 0.15
    assert worst < 0.19


def test_a_published_run_on_many_h100s_is_met_and_is_slower_than_on_few():
    """MosaicML's MPT-7B, with the same batch for each GPU: the rings' hops make the difference."""
    flags = (
        "--mock-data --bf16 --num-layers 32 --hidden-size 4096 --num-attention-heads 32 "
        "--seq-length 2048 --micro-batch-size 6 --attention-dropout 0 --hidden-dropout 0 "
        f"--vocab-size 50368{SHARDING}optim_grads_params --global-batch-size "
    )
    target = Target.of(config_of(flags + "48", 8), 50368, KNOWN["H100"], gpus_per_node=8)

    def seconds(target, ranks):
        return target.planner(config_of(f"{flags}{6 * ranks}", ranks)).predict().step_seconds

    few, many = seconds(target, 8), seconds(target, 512)
    assert [few, many] == pytest.approx([1.1546, 1.2706], rel=0.1)
    assert many > 1.05 * few
    without_hops = target.with_machine(
        replace(target.machine, link_hop_seconds=0, network_hop_seconds=0)
    )
    assert seconds(without_hops, 512) < 1.01 * seconds(without_hops, 8)


def test_the_fit_finds_the_constants_that_made_the_runs():
    truth, predictor = FittedConstants(sustained=0.9, collective=0.6), Predictor()
    small = next(korthikanti_runs()) | {"layers": "2"}
    runs = [small, small | {"tp": "1", "gpus": "1"}, small | {"seq": "512", "micro_batch": "1"}]
    made = [run | {"step_seconds": str(predictor.seconds(run, truth))} for run in runs]
    assert fit(made, predictor) == pytest.approx(truth, abs=0.03)
    assert truth != pytest.approx(FITTED, abs=0.03)


def test_smaller_nodes_slow_the_tensor_group_and_sharding_adds_traffic(a100):
    flags = f"{TP}8{SP}{SHARDING}"
    data = [
        by_kind(a100, flags + s)["data"] for s in ("optim", "optim_grads", "optim_grads_params")
    ]
    assert 5 * data[0] < data[1] < data[2]
    whole = by_kind(a100, flags + "optim")["tensor"]
    halved = a100.with_machine(replace(a100.machine, ranks_per_node=4))
    assert by_kind(halved, flags + "optim")["tensor"] > 1.5 * whole


@pytest.mark.parametrize("seed", range(6))
def test_the_bounds_are_bounds(a100, seed):
    draw = random.Random(seed).choice
    flags = f"{draw([f'{TP}4', f'{TP}2 --context-parallel-size 4'])}{SP}{PP}{draw([1, 2, 4])}"
    flags += SHARDING + draw(["no_shard", "optim", "optim_grads", "optim_grads_params"])
    flags += f" --recompute-granularity {draw(['none', 'full'])} --global-batch-size 64"
    config, seconds = config_of(LLAMA + flags), sum(by_kind(a100, flags).values())
    even = Estimator(a100).of(config, config).lower_bound(Detail.ANY_SCHEDULE)
    assert seconds / 4 < least_seconds(config, a100) <= even <= seconds + 1e-9


def test_ranks_that_share_cores_fill_each_others_bubbles(a100):
    def seconds(cores, flags):
        target = a100.with_machine(Machine(flops=1e14, ranks_per_node=4, concurrent_ranks=cores))
        return sum(by_kind(target, f"{TP}4{SP} --global-batch-size 4{flags}", 4 * 4).values())

    assert seconds(2, "") == pytest.approx(2 * seconds(4, ""))
    assert seconds(1, f"{PP}4") == pytest.approx(seconds(1, ""))
    assert seconds(4, f"{PP}4") > 1.5 * seconds(4, "")


SMALL = " --num-layers 4 --hidden-size 2560 --seq-length 1024 --global-batch-size 32"


@pytest.mark.quick
@pytest.mark.parametrize("sharding", ["optim", "optim_grads_params"])
def test_without_a_pipeline_a_step_is_its_passes_with_their_traffic(a100, sharding):
    """The simulated passes and the busy seconds are counted apart, and must agree."""
    config = config_of(f"{LLAMA}{SMALL} --recompute-granularity full{SHARDING}{sharding}", 2)
    prediction = a100.planner(config).predict()
    seconds = prediction.seconds_by_kind
    assert min(seconds["data"], seconds["recompute"], seconds["optimizer"]) > 0
    assert seconds["pipeline"] == pytest.approx(0, abs=1e-9)

    config = config_of(f"{LLAMA}{SMALL} --global-batch-size 4{SHARDING}{sharding}", 2)
    prediction = a100.planner(config).predict()
    (passes,) = prediction.passes
    busy = prediction.step_seconds - prediction.seconds_by_kind["optimizer"]
    assert passes[-1].end == pytest.approx(busy)


def test_the_ends_of_a_pipeline_exchange_a_tied_tables_gradient(a100):
    def seconds_after_the_last_pass(flags):
        prediction = a100.planner(
            config_of(f"{flags}{SMALL} --global-batch-size 4{PP}2", 2)
        ).predict()
        last_end = max(passes[-1].end for passes in prediction.passes)
        return prediction.step_seconds - prediction.seconds_by_kind["optimizer"] - last_end

    assert seconds_after_the_last_pass(LLAMA) == pytest.approx(0, abs=1e-9)
    tied = LLAMA.replace("--untie-embeddings-and-output-weights", "")
    transfer = Rates(a100.machine, pp=2).transfer_seconds(4 * 128000 * 2560)
    assert seconds_after_the_last_pass(tied) == pytest.approx(transfer)
