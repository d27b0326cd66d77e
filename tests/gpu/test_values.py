"""The numbers that the trainer computes on CUDA. Only a real GPU can check them."""

import pytest
import torch

from megasel.model.attention.heads import Heads
from megasel.rng.masks import DropoutRate, Span, keep_mask
from megasel.rng.tracker import RandomSite, RNGTracker
from tests.device.test_matmul import accumulation_errors
from tests.gpu.shapes import EXACT, GPU, SHAPE
from tests.rng.test_triton_mask import KEY, SPANS, THRESHOLD, expected_mask
from tests.steps import (
    GEMMA,
    LLAMA,
    OLMO,
    PACKED,
    SELECTIVE,
    UNFUSED,
    identical,
    take_steps,
)

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu]

NO_DROPOUT = " --hidden-dropout 0 --attention-dropout 0 "


def test_the_mask_kernel_is_philox():
    spans = [Span(KEY + index, *span) for index, span in enumerate(SPANS)]
    mask = keep_mask(spans, DropoutRate(THRESHOLD / 65536), torch.device("cuda"))
    assert mask.tolist() == [bit for span in spans for bit in expected_mask(*span)]


def test_the_whole_attention_mask_is_its_blocks():
    heads, device = Heads(2, 200, 3, 3, 8, first_head=3), torch.device("cuda")
    site, rate = RandomSite(RNGTracker(0), (4, 9), 0, "attn.weights"), DropoutRate(0.3)
    whole = heads.whole_mask(site, rate, device)
    for block in heads.query_blocks():
        assert torch.equal(
            whole[:, :, block, : block.stop], heads.block_mask(site, block, rate, device)
        )


def test_the_matmul_sums_weight_gradients_in_fp32():
    own, rounded = accumulation_errors(torch.device("cuda"), 600)
    assert own < 1e-5 < rounded


@pytest.mark.parametrize("model", ["", LLAMA], ids=["gpt", "llama"])
def test_every_plan_gives_the_same_bits(model):
    modes = ["", SELECTIVE + "--recompute-verify", "--recompute-granularity full"]
    modes += ["--recompute-granularity uniform", "--seed 1"]
    plain, *planned, other_seed = take_steps(1, [EXACT + model + mode for mode in modes])
    assert all(identical(steps, plain) for steps in planned)
    assert all(steps.activation_bytes < plain.activation_bytes for steps in planned)
    assert not identical(other_seed, plain)


def test_the_gpu_gives_the_cpus_run():
    (cpu,) = take_steps(1, [SHAPE + NO_DROPOUT])
    for gpu in take_steps(1, [GPU + NO_DROPOUT + "--bf16" + kind for kind in ("", UNFUSED)]):
        assert gpu.losses == pytest.approx(cpu.losses, rel=2e-3)
        assert gpu.grad_norms == pytest.approx(cpu.grad_norms, rel=2e-2)


@pytest.mark.parametrize("model", [GEMMA, OLMO + PACKED], ids=["window", "documents"])
def test_variable_length_flash_gives_the_cpus_run_and_exact_replays(model):
    (cpu,) = take_steps(1, [SHAPE + model + NO_DROPOUT])
    cases = [
        EXACT + model + more for more in (NO_DROPOUT, "", SELECTIVE + "--activation-budget 0.15")
    ]
    gpu, dropping, planned = take_steps(1, cases)
    assert gpu.losses == pytest.approx(cpu.losses, rel=2e-3)
    assert gpu.grad_norms == pytest.approx(cpu.grad_norms, rel=2e-2)
    assert identical(planned, dropping)
