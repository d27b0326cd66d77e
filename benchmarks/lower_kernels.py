"""Lower every compiled op for an H100, and report its kernels and temporary buffers.

python -m benchmarks.lower_kernels [--flags "TRAINING FLAGS"]     under a minute

It needs torch's CUDA wheel, but no GPU and no driver. It fails if an op allocates more than the
planner allows for. It patches Inductor's internals, and was written for torch 2.11.
"""

import argparse
import ast
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.harness import markdown, mebibytes
from megasel.config.reading import parse_config
from megasel.device.compiler import Kernel, graph_of
from megasel.device.matmul import add_weight_gradient
from megasel.planning.job import trace_model
from megasel.recompute.allocations import Allocations
from megasel.torch_private import compile_with_inductor

CONFIGS = Path(__file__).parent.parent / "configs"
# Between them, these use every compiled op.
RUNS = {
    "gpt3-1.3b": f"--config {CONFIGS}/gpt3-1.3b.toml --hidden-dropout 0.1",
    "llama-8b": f"--config {CONFIGS}/llama-8b.toml",
    "gpt2-124m, unfused": f"--config {CONFIGS}/gpt2-124m.toml --attention-backend unfused "
    "--attention-dropout 0.1",
    "small, fp32": "--mock-data --vocab-size 50257 --hidden-size 512 --micro-batch-size 1 --swiglu "
    "--seq-length 1024 --normalization RMSNorm --position-embedding-type rope --rotary-percent 0.5",
    "Gemma's layer, packed": f"--config {CONFIGS}/gpt3-1.3b.toml --normalization RMSNorm --geglu "
    "--openai-gelu --qk-layernorm --norm-placement sandwich --position-embedding-type rope "
    "--reset-position-ids",
    "qwen3-30b-a3b": f"--config {CONFIGS}/qwen3-30b-a3b.toml --expert-model-parallel-size 1",
    "OLMo's layer": f"--config {CONFIGS}/llama-8b.toml --qk-layernorm --norm-placement post "
    "--qk-layernorm-scope projection",
}
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)


class Lowered(BaseException):
    """Carries Inductor's code past its handlers, before anything would need a driver."""


@contextmanager
def pretending_an_h100() -> Iterator[None]:
    def stop(graph: GraphLowering) -> None:
        raise Lowered(graph.codegen()[0].value)

    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "sm_90",
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(name, return_value=answer))
        for owner in (CudaInterface, CudaInterface.Worker):
            stack.enter_context(patch.object(owner, "get_device_properties", return_value=H100))
        stack.enter_context(patch.object(CudaInterface, "is_bf16_supported", return_value=True))
        stack.enter_context(patch.object(GraphLowering, "compile_to_module", stop))
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1))
        yield


def compiled_calls(flags: str) -> list[tuple[Kernel, tuple]]:
    """Each distinct call of a compiled function, with meta tensors, from the planner's trace."""
    calls = {}

    def recording(allocations: Allocations, function: Kernel, original=Allocations.as_one_kernel):
        def call(*arguments):
            if function is not add_weight_gradient:
                calls[function, describe(arguments)] = function, arguments
            return original(allocations, function)(*arguments)

        return call

    config = parse_config(flags.split(), 8)
    with patch.object(Allocations, "as_one_kernel", recording):
        trace_model(config, config.tokenizer.vocab_size or 50_257, "cuda")
    return list(calls.values())


def describe(arguments: tuple) -> str:
    return ", ".join(
        "x".join(map(str, a.shape)) if isinstance(a, Tensor) else str(a)
        for a in arguments
        if a is not None and not isinstance(a, float)
    )


def lower(function: Kernel, arguments: tuple) -> str:
    """The Python wrapper that Inductor writes, with the Triton kernels above it."""
    with FakeTensorMode():
        on_gpu = [
            torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device="cuda:0")
            if isinstance(a, Tensor)
            else a
            for a in arguments
        ]
    try:
        tensors = [a for a in on_gpu if isinstance(a, Tensor)]
        compile_with_inductor(graph_of(function, on_gpu), tensors)
    except Lowered as lowered:
        return lowered.args[0]
    raise SystemExit(f"{function.__name__} came from a cache; empty Inductor's")


def kernels_and_temporaries(code: str) -> tuple[list[str], list[int]]:
    """What the wrapper launches, and the sizes of the buffers that it makes and does not return."""
    wrapper = code[code.index("def call(") :]
    wrapper, _, rest = wrapper.partition(" return ")
    buffers, kernels = {}, re.findall(r"(\w+)\.run\(|(?:extern_kernels|ops\.aten)\.(\w+)", wrapper)
    for line in wrapper.splitlines():
        if made := re.search(r"(buf\d+) = empty_strided_cuda\((.*), torch\.(\w+)\)", line):
            shape, _ = ast.literal_eval(made[2])
            buffers[made[1]] = prod(shape) * getattr(torch, made[3]).itemsize
        elif reused := re.search(r"(buf\d+) = .*?(buf\d+).*# reuse", line):
            buffers[reused[1]] = buffers.pop(reused[2])
    returned = re.findall(r"buf\d+", rest.partition("\n")[0])
    return list(map("".join, kernels)), [n for name, n in buffers.items() if name not in returned]


def planners_allowance(function: Kernel, arguments: tuple) -> int:
    """What the planner expects a call to hold at its fullest, beyond its results."""
    with torch.no_grad(), Allocations([]) as allocations:
        _results = allocations.as_one_kernel(function)(*arguments)
    return allocations.take_peak() - allocations.live


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flags", help="a run on 8 ranks, instead of the recipes")
    parser.add_argument("--code", action="store_true", help="also print what Inductor writes")
    arguments = parser.parse_args()
    if torch.version.cuda is None:
        raise SystemExit("this needs torch's CUDA wheel: pip install torch==2.11.0")
    rows = [["Run", "Op", "Arguments", "Kernels", "Temporaries (MiB)", "Allowed for (MiB)"]]
    unknown = []
    for name, flags in ({"given": arguments.flags} if arguments.flags else RUNS).items():
        for function, inputs in compiled_calls(flags):
            with pretending_an_h100():
                code = lower(function, inputs)
            if arguments.code:
                print(code)
            kernels, temporaries = kernels_and_temporaries(code)
            allowed, op = planners_allowance(function, inputs), function.__name__.strip("_")
            sizes = " + ".join(map(mebibytes, temporaries)) or "none"
            rows.append([name, op, describe(inputs), len(kernels), sizes, mebibytes(allowed)])
            unknown += [f"{op} in {name}"] * (sum(temporaries) > allowed)
    print(markdown(rows))
    if unknown:
        sys.exit(f"the planner does not know the buffers of {', '.join(unknown)}")


if __name__ == "__main__":
    main()
