"""As much of the CUDA path as a CPU can run: SDPA, compiled pointwise ops, the choice of GPU."""

import os

import pytest
import torch
from torch.nn.attention import SDPBackend

from megasel.config.reading import parse_config
from megasel.device.compiler import Compiler
from megasel.device.kernels import Kernels, choose_device, choose_kernels, configure_cuda
from megasel.device.matmul import widen_gradients
from megasel.errors import UserError
from megasel.model.attention.ops import FusedAttention
from megasel.model.context import ModelContext
from megasel.model.gpt import GPTChunk
from megasel.model.microbatch import Microbatch
from megasel.parallel.group import StandInGroup
from megasel.planning.job import trace_model
from megasel.recompute.allocations import Allocations
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import Plan, uniform_layers
from megasel.rng.tracker import RNGTracker
from megasel.torch_private import compile_with_inductor
from megasel.training.trainer import Trainer
from tests.ranks import on_ranks, pretrain, words
from tests.steps import (
    GEMMA,
    LLAMA,
    OLMO,
    SELECTIVE,
    SP,
    TINY,
    TP2,
    UNFUSED,
    Case,
    identical,
    reader_for,
    take_steps,
    with_trainers,
)

# The CPU's flash kernel has no dropout.
FLAGS = TINY + "--num-layers 2 --attention-dropout 0 "
compilations = []


def counting_backend(graph, _inputs):
    compilations.append(graph)
    return graph.forward


def as_on_cuda():
    return Kernels("cuda", Compiler(counting_backend))


@pytest.mark.parametrize("model", ["", OLMO, GEMMA], ids=["gpt", "olmo", "gemma"])
def test_cudas_kernels_give_the_cpus_run_and_exact_replays(model):
    flags = FLAGS + model
    modes = ["", SELECTIVE + "--recompute-verify", "--recompute-granularity uniform"]
    cpu, plain, *planned = take_steps(
        1, [flags, *(Case(flags + m, kernels=as_on_cuda) for m in modes)]
    )
    assert plain.losses == pytest.approx(cpu.losses, rel=1e-5)
    torch.testing.assert_close(plain.gradients, cpu.gradients, rtol=1e-3, atol=1e-6)
    assert not identical(plain, cpu)
    assert all(identical(steps, plain) for steps in planned)


def count_compilations(trainer, _case):
    counts = [len(compilations)]
    with reader_for(trainer) as reader:
        for _ in range(2):
            trainer.step(reader.read(trainer.progress.consumed_samples))
            counts.append(len(compilations))
    return counts


def test_profiling_has_compiled_all_that_training_and_replay_need():
    case = Case(FLAGS + LLAMA + SELECTIVE + "--bf16", kernels=as_on_cuda)
    ((counts,),) = with_trainers(1, count_compilations, [case])
    assert counts[0] == counts[1] == counts[2] > 0


@pytest.mark.parametrize("model", ["", LLAMA, UNFUSED, TP2 + SP + "--bf16", GEMMA + TP2 + "--bf16"])
@pytest.mark.quick
def test_a_microbatch_never_reads_a_value_back(model):
    """Meta tensors have no values, so whatever would wait for a GPU raises on them."""
    config, meta = parse_config(words(TINY + model), 2), torch.device("meta")
    context = ModelContext.of(
        config, 101, StandInGroup(config.parallel.tp), StandInGroup(), Kernels("cuda")
    )
    layers = uniform_layers([trace_model(config, 101, "cuda").op_names] * 4, 2)
    manager = RecomputeManager(Plan(tuple(layers), (4,)), RNGTracker(0))
    chunk = GPTChunk(context, range(4), manager, True, True).to(context.dtype)
    chunk.allocate(meta)
    widen_gradients(chunk)
    tokens = torch.zeros(2 * 72, dtype=torch.long, device=meta)
    loss = chunk(None, Microbatch((0, 1), tokens, tokens, 1.0))
    loss.backward()
    assert all(weight.grad is not None for weight in chunk.parameters())
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


@pytest.mark.parametrize(
    ("gpus", "under_torchrun", "expected"),
    [
        (8, True, "cuda:3"),
        (8, False, "cuda:3"),
        (1, False, "cuda:0"),
        (2, True, None),
        (0, True, None),
    ],
)
@pytest.mark.quick
def test_the_local_rank_picks_the_gpu(monkeypatch, gpus, under_torchrun, expected):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if under_torchrun:
        monkeypatch.setenv("LOCAL_RANK", "3")
    if expected is None:
        with pytest.raises(UserError, match="GPU"):
            choose_device("nccl", 3)
    else:
        assert choose_device("nccl", 3) == torch.device(expected) == torch.device("cuda", *chosen)


def test_a_node_without_a_compiler_is_told_so(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="C compiler"):
        choose_kernels(parse_config([]), torch.device("cuda"))


@pytest.mark.parametrize(("capability", "has_flash"), [((7, 5), False), ((8, 0), True)])
def test_gpus_before_ampere_mask_without_flash(monkeypatch, capability, has_flash):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    kernels = choose_kernels(parse_config([]), torch.device("cuda"))
    assert kernels.has_varlen_attention(torch.float16, 64) == has_flash


def fail_as_nccl_does():
    def step(*_):
        raise torch.distributed.DistBackendError("NCCL error\nLast error:\nDuplicate GPU detected")

    Trainer.step = step


def test_nccls_own_cause_reaches_the_user():
    run = pretrain(TINY, check=False, prepare=fail_as_nccl_does)
    assert run.statuses == [2]
    assert "NCCL failed on rank 0 (Duplicate GPU detected)" in run.output


def test_the_trace_counts_flash_attentions_scratch_space():
    def backward_peak(flags):
        graph = trace_model(parse_config(words(TINY + "--bf16 " + flags)), 101, "cuda").layers[0]
        return max(step.peak_bytes.later for step in graph.backward)

    query_gradient_in_fp32 = 2 * 72 * 32 * 4
    assert backward_peak("--deterministic-mode") > backward_peak("") + 8 * query_gradient_in_fp32


def test_a_window_on_a_gpu_costs_its_share_of_the_flops_and_no_s_by_s_tensor():
    def attention(flags):
        config = parse_config(words(f"{TINY} {LLAMA} --bf16 --seq-length 4096 {flags}"))
        graph = trace_model(config, 101, "cuda").layers[0]
        (op,) = (op for op in graph.ops if op.name in ("attn.core", "attn.window"))
        return op.work.flops, max(op.running_bytes, *(s.peak_bytes[0] for s in graph.backward))

    (full, _), (half, peak) = (
        attention(""),
        attention("--window-size 2047,0 --reset-attention-mask"),
    )
    assert half == pytest.approx(0.75 * full)
    assert peak < 4096**2


def settings_when_deterministic():
    configure_cuda(deterministic=True)
    names = ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO")
    return torch.are_deterministic_algorithms_enabled(), *map(os.environ.get, names)


def test_deterministic_mode_sets_what_the_user_has_not():
    (settings,) = on_ranks(1, settings_when_deterministic, environment={"NCCL_ALGO": "Tree"})
    assert settings == (True, ":4096:8", "Tree")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--bf16 --attention-dropout 0", "SDPA (cuDNN, else flash, else memory-efficient)"),
        ("--bf16 --attention-dropout 0.1", "SDPA (flash, else memory-efficient)"),
        ("--bf16 --attention-dropout 0 --deterministic-mode", "SDPA (flash, else"),
        ("", "SDPA (memory-efficient)"),
        ("--fp64", "blocked"),
    ],
)
def test_cudnn_gets_no_dropout_to_round_and_the_start_up_line_knows(flags, said):
    config = parse_config(words(flags))
    kernels = Kernels("cuda", deterministic=config.run.deterministic_mode)
    assert kernels.describe(config.model, config.precision).startswith(f"attention {said}")
    attention = FusedAttention(
        ModelContext.of(config, 101, StandInGroup(), StandInGroup(), kernels)
    )
    backends = attention.kernel.keywords.get("backends", [])
    assert (SDPBackend.CUDNN_ATTENTION in backends) == ("cuDNN" in said)


def scale_in_place_and_sum(x, factor):
    return x.mul_(factor).sum(1)


def test_inductor_compiles_once_per_shape_and_constant():
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return compile_with_inductor(graph, examples)

    compiler, x = Compiler(backend), torch.ones(2, 3)
    assert compiler(scale_in_place_and_sum)(x, 2).tolist() == [6, 6]
    assert compiler(scale_in_place_and_sum)(x, 2).tolist() == [12, 12]
    assert len(graphs) == 1
    assert compiler(scale_in_place_and_sum)(x, 3).tolist() == [36, 36]
    assert compiler(scale_in_place_and_sum)(torch.ones(3, 2).t(), 3).tolist() == [9, 9]
    assert len(graphs) == 3


def test_the_trace_allows_for_a_compiled_reductions_partial_sums():
    x = torch.empty(4096, 64, device="meta")
    with Allocations([]) as allocations:
        total = allocations.as_one_kernel(lambda t: (t * t).sum(0))(x)
    assert allocations.take_peak() == total.nbytes + x.nbytes // 64
