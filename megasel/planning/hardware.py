"""Devices to plan for: known GPUs, or one described in a small TOML file."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from megasel.config.sizes import parse_size
from megasel.config.textfile import read_toml
from megasel.errors import UserError, raise_problems


@dataclass(frozen=True)
class Hardware:
    """Rates are per rank and per second; bandwidths are bytes in one direction."""

    name: str
    memory_bytes: int
    # Dense 16-bit matmul peak: the denominator of MFU.
    flops: float
    memory_bandwidth: float
    # Within a tensor-parallel group, and between stages and data ranks.
    link_bandwidth: float
    network_bandwidth: float
    # The matmul peak in 32 bits or more.
    fp32_flops: float
    # The share of the peak that a training run's matmuls reach. Set so that estimates come near
    # Megatron-LM's published MFU, not measured.
    efficiency: float = 0.6
    latency: float = 20e-6


# Data-sheet rates of the SXM parts, with one InfiniBand port per GPU as in DGX nodes.
KNOWN = {
    "A100": Hardware("A100", 81920 << 20, 312e12, 2039e9, 300e9, 25e9, 19.5e12, efficiency=0.7),
    "H100": Hardware("H100", 81559 << 20, 989e12, 3350e9, 450e9, 50e9, 67e12),
    "H200": Hardware("H200", 143771 << 20, 989e12, 4800e9, 450e9, 50e9, 67e12),
}
_REQUIRED = ("memory", "tflops", "memory-bandwidth", "link-bandwidth")
_OPTIONAL = ("name", "network-bandwidth", "fp32-tflops", "efficiency")


def recognize(device: torch.device) -> Hardware | None:
    """The known GPU that `device` is, if any."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    # H100 and H200 cards for PCIe slots are slower than the SXM parts.
    if "A100" not in name and ("PCIe" in name or "NVL" in name):
        return None
    return next((KNOWN[known] for known in KNOWN if re.search(rf"\b{known}\b", name)), None)


def peak_flops_of(device: torch.device) -> float | None:
    known = recognize(device)
    return known.flops if known else None


def find_hardware(name: str) -> Hardware:
    if name.upper() in KNOWN:
        return KNOWN[name.upper()]
    if not name.lower().endswith(".toml"):
        raise UserError(f"unknown --hardware {name}; give {', '.join(KNOWN)} or a .toml file")
    table = {
        key.replace("_", "-"): value for key, value in read_toml(name, "hardware file").items()
    }
    problems = [f"{key} is missing" for key in _REQUIRED if key not in table]
    values: dict[str, Any] = {}
    for key, value in table.items():
        try:
            values[key] = _convert(key, value)
        except ValueError as error:
            problems.append(f"{key} {error}")
    raise_problems(f"hardware file {name}: {problem}" for problem in problems)
    return Hardware(
        name=values.get("name", name),
        memory_bytes=values["memory"],
        flops=values["tflops"] * 1e12,
        memory_bandwidth=values["memory-bandwidth"] * 1e9,
        link_bandwidth=values["link-bandwidth"] * 1e9,
        network_bandwidth=values.get("network-bandwidth", values["link-bandwidth"]) * 1e9,
        fp32_flops=values.get("fp32-tflops", values["tflops"] / 16) * 1e12,
        efficiency=values.get("efficiency", Hardware.efficiency),
    )


def _convert(key: str, value: Any) -> Any:
    if key not in _REQUIRED + _OPTIONAL:
        raise ValueError(f"is unknown; the keys are {', '.join(_REQUIRED + _OPTIONAL)}")
    if key == "name":
        return str(value)
    if key == "memory":
        return parse_size(str(value))
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError("must be a number above 0 (bandwidths are in GB/s)")
    if key == "efficiency" and value > 1:
        raise ValueError("must be a share of the peak, at most 1")
    return value
