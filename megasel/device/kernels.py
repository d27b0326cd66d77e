"""Which kernels a run uses. The device and the flags decide; a recompute plan never does."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.config.training import PrecisionConfig
from megasel.device.apex import Apex, find_apex
from megasel.device.compiler import Compiler, Kernel, eager
from megasel.device.grouped import GroupedMatmuls
from megasel.device.matmul import add_weight_gradient
from megasel.errors import UserError

# torch has a kernel for grouped matmuls on Hopper and on Blackwell's data-centre GPUs.
GROUPED_MATMUL_GENERATIONS = (9, 10)
BACKEND_NAMES = {
    SDPBackend.CUDNN_ATTENTION: "cuDNN",
    SDPBackend.FLASH_ATTENTION: "flash",
    SDPBackend.EFFICIENT_ATTENTION: "memory-efficient",
}


@dataclass(frozen=True)
class Kernels:
    """The kernels that a model is built with. The planner builds one with kernels that trace."""

    # The device that the run is for, also while its model is traced on meta tensors.
    device_type: str = "cpu"
    # This turns a function of pointwise ops into one kernel.
    fuse: Callable[[Kernel], Kernel] = eager
    apex: Apex | None = None
    deterministic: bool = False
    # Whether the norms are apex's too, and not only Adam.
    apex_norms: bool = False
    add_weight_gradient: Kernel = add_weight_gradient
    grouped: GroupedMatmuls = field(default_factory=GroupedMatmuls)
    # Flash attention needs Ampere or later.
    has_flash: bool = True
    # Long loops iterate through this function, so that a trace can run only a few of their rounds.
    rounds: Callable[[range], Iterator[int]] = iter

    @property
    def fuses_pointwise(self) -> bool:
        return self.fuse is not eager

    def sdpa_backends(self, dtype: torch.dtype, dropout: float) -> list[SDPBackend]:
        """Return SDPA's backends with the best first, or none if the blocked kernel serves instead.

        The blocked kernel is megasel's own attention, which takes one block of queries at a time.
        The math backend is never among them, since it would hold a score for every pair of tokens.
        """
        # CUDA has no fused float64 attention. On the CPU the blocked kernel is the faster one.
        if self.device_type != "cuda" or dtype == torch.float64:
            return []
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        # cuDNN's is the fastest on Hopper. But it takes only 16 bits, its backward is not
        # deterministic, and it rounds the dropout probability to a multiple of 1/16.
        if self.deterministic or dropout or dtype.itemsize > 2:
            return backends
        return [SDPBackend.CUDNN_ATTENTION, *backends]

    def has_varlen_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        """Return whether flash serves windows and document masks, or else the blocked kernel."""
        is_usual_head = head_size % 8 == 0 and head_size <= 256
        has_flash = self.device_type == "cuda" and self.has_flash
        return has_flash and dtype.itemsize == 2 and is_usual_head

    def describe(
        self, model: ModelConfig, precision: PrecisionConfig, masks_documents: bool = False
    ) -> str:
        """Name the kernels, for the line that a run prints at its start."""
        norm = "apex Fused" if self.apex_norms else "torch "
        return (
            f"attention {self._describe_attention(model, precision, masks_documents)}, "
            f"norm {norm}{model.normalization}, "
            f"optimizer {'apex FusedAdam' if self.apex else 'torch fused AdamW'}, "
            f"pointwise {'compiled' if self.fuses_pointwise else 'eager'}, "
            f"masks {'Triton Philox' if self.device_type == 'cuda' else 'NumPy PCG'}"
        )

    def _describe_attention(
        self, model: ModelConfig, precision: PrecisionConfig, masks_documents: bool
    ) -> str:
        if not model.fused_attention:
            return "unfused"
        dtype = compute_dtype(precision)
        backends = self.sdpa_backends(dtype, model.attention_dropout)
        if not backends:
            return "blocked"
        if not precision.mixed:
            backends = [SDPBackend.EFFICIENT_ATTENTION]  # No other takes fp32.
        sdpa = f"SDPA ({', else '.join(BACKEND_NAMES[each] for each in backends)})"
        has_varlen = self.has_varlen_attention(dtype, model.head_size)
        masked = "variable-length flash" if has_varlen else "blocked"
        has_window = model.window is not None
        if masks_documents or (has_window and all(model.windowed_layers)):
            return masked
        return f"{sdpa} and, under the window, {masked}" if has_window else sdpa


def compute_dtype(precision: PrecisionConfig) -> torch.dtype:
    """Return the type of the activations, and of the weights that compute them."""
    return getattr(torch, precision.dtype_name)


def master_dtype(precision: PrecisionConfig) -> torch.dtype:
    """Return the type of master weights, gradients and optimizer state."""
    return torch.float64 if precision.fp64 else torch.float32


def choose_kernels(config: Config, device: torch.device) -> Kernels:
    """Return the kernels for a run on `device`, or refuse flags that it cannot follow."""
    run = config.run
    on_gpu = device.type == "cuda"
    # apex's Adam does its arithmetic in fp32 whatever the tensors are.
    apex = find_apex() if on_gpu and not (run.no_apex or config.precision.fp64) else None
    if run.apex_norms and (apex is None or config.model.apply_layernorm_1p):
        raise UserError(
            "--apex-norms needs a GPU and apex with its CUDA extensions, and goes with none of "
            "--no-apex, --fp64 and --apply-layernorm-1p; drop it to use torch's norms"
        )
    if config.precision.bf16 and config.precision.disable_bf16_reduced_precision_matmul:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if not on_gpu:
        return Kernels(deterministic=run.deterministic_mode)
    _require_triton()
    capability = torch.cuda.get_device_capability(device)
    return Kernels(
        device_type="cuda",
        fuse=Compiler(),
        apex=apex,
        deterministic=run.deterministic_mode,
        apex_norms=run.apex_norms,
        grouped=GroupedMatmuls(has_kernel=capability[0] in GROUPED_MATMUL_GENERATIONS),
        has_flash=capability >= (8, 0),
    )


def _require_triton() -> None:
    """Refuse a node on which Triton cannot build kernels."""
    if importlib.util.find_spec("triton") is None:
        raise UserError("training on CUDA needs Triton, which comes with torch's Linux CUDA wheels")
    has_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    if not (has_compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()):
        raise UserError(
            "Triton builds its launchers with a C compiler and Python's headers, which this node "
            "lacks; install them (on Debian, gcc and python3-dev), or use a devel container"
        )


def choose_device(backend: str | None, local_rank: int) -> torch.device:
    """Return this rank's device, and make it the current one if it is a GPU."""
    if backend == "gloo" or (backend is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if count == 0:
        raise UserError("--distributed-backend nccl needs a GPU, and torch sees none; use gloo")
    # With `srun --gpus-per-task=1` each rank sees only its own GPU.
    index = 0 if count == 1 and "LOCAL_RANK" not in os.environ else local_rank
    if index >= count:
        raise UserError(
            f"local rank {local_rank} has no GPU: this node shows {count}; start one rank per GPU"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def configure_cuda(deterministic: bool) -> None:
    """Choose deterministic kernels if asked to. Call this before CUDA starts.

    Environment variables that the user has set are left as they are.
    """
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("NCCL_ALGO", "Ring")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
