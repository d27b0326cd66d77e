"""The GPUs that `--hardware` can name, and the TOML files that describe any other device."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import torch

from megasel.config.flag import Bounds
from megasel.config.textfile import read_toml
from megasel.errors import UserError
from megasel.schema import load
from megasel.sizes import format_size, parse_size

# Where no figure is published, fused attention reaches this share of a large matmul's FLOP/s.
ATTENTION_SHARE = 0.6
# PCIe cards sit in all kinds of machines, so each is assumed to have a port of 25 Gbit/s.
CARD_NETWORK_BANDWIDTH = 25e9 / 8
# The CUDA context and NCCL's buffers take this much of a GPU's memory, outside torch's allocator.
CUDA_CONTEXT_BYTES = 1 << 30


class FittedConstants(NamedTuple):
    """The constants that no data sheet gives. They hold for every model and GPU."""

    # A training run's large matmuls reach this share of the FLOP/s of the best matmul shape.
    sustained: float
    # A collective reaches this share of a plain transfer's bandwidth. It is slower because its
    # messages are short, and because it waits for the last rank to arrive.
    collective: float


# benchmarks/published.py fits these to published runs, and prints them.
FITTED = FittedConstants(sustained=0.84, collective=0.48)


class PublishedError(NamedTuple):
    """How far estimates were from published runs that the fit had not seen, as shares of a step."""

    runs: int
    mean: float
    # Nine in ten errors lie between these two. A negative error is an estimate that is too fast.
    low: float
    high: float


@dataclass(frozen=True)
class Hardware:
    """One GPU's data sheet. Rates are per second, and bandwidths are bytes in one direction."""

    name: str
    memory_bytes: int
    # The peak of dense 16-bit matmuls, which is the denominator of MFU.
    flops: float
    memory_bandwidth: float
    # The bandwidth to the other GPUs of its node.
    link_bandwidth: float
    # The bandwidth to other nodes.
    network_bandwidth: float
    # The peak of matmuls in 32 bits or more.
    fp32_flops: float
    # The share of the peak that a training run's large matmuls reach.
    efficiency: float = 0.6
    multiprocessors: int = 132
    # A node without a switch divides `link_bandwidth` into one link for each other GPU.
    direct_links: int = 1
    # The share of the peak that fused attention reaches on long sequences.
    attention_efficiency: float = ATTENTION_SHARE * efficiency
    # This is None where no published run has checked the estimates.
    published_error: PublishedError | None = None
    is_from_file: bool = False


class Card(NamedTuple):
    """The data sheet of a GPU for a PCIe slot, in the units in which it is published."""

    name: str
    sold_gigabytes: int
    # The memory that CUDA reports. It is less than what is sold, above all where ECC is on.
    mebibytes: int
    # The peak of dense 16-bit matmuls that sum in fp32. GeForce cards are twice as fast with fp16
    # sums, and advertised figures often count sparsity too. Training uses neither.
    tflops: float
    fp32_tflops: float
    # Both are in GB/s. A slot's 16 lanes carry 32 in each direction with PCIe 4.0, and 64 with 5.0.
    memory_bandwidth: int
    slot_bandwidth: int
    multiprocessors: int

    def as_hardware(self) -> Hardware:
        """Return the card with the default efficiency, since no published run has measured it."""
        return Hardware(
            self.name,
            memory_bytes=self.mebibytes << 20,
            flops=self.tflops * 1e12,
            memory_bandwidth=self.memory_bandwidth * 1e9,
            link_bandwidth=self.slot_bandwidth * 1e9,
            network_bandwidth=CARD_NETWORK_BANDWIDTH,
            fp32_flops=self.fp32_tflops * 1e12,
            multiprocessors=self.multiprocessors,
        )


# fmt: off
CARDS = (
    #     name           GB  MiB    TFLOP/s  fp32   memory  slot  multiprocessors
    Card("RTX 3090",     24, 24259,  71.0,   35.6,   936,   32,    82),
    Card("RTX 4090",     24, 24074, 165.2,   82.6,  1008,   32,   128),
    Card("RTX 5090",     32, 32199, 209.5,  104.8,  1792,   64,   170),
    Card("A10",          24, 22513, 125.0,   31.2,   600,   32,    72),
    Card("A10G",         24, 22587,  70.0,   35.0,   600,   32,    80),
    Card("L4",           24, 22563, 121.0,   30.3,   300,   32,    58),
    Card("RTX A5000",    24, 24114, 111.1,   27.8,   768,   32,    64),
    Card("RTX A6000",    48, 48676, 154.8,   38.7,   768,   32,    84),
    Card("RTX 6000 Ada", 48, 48622, 364.2,   91.1,   960,   32,   142),
    Card("A40",          48, 45416, 149.7,   37.4,   696,   32,    84),
    Card("L40",          48, 45468, 181.0,   90.5,   864,   32,   142),
    Card("L40S",         48, 45589, 362.0,   91.6,   864,   32,   142),
)
# fmt: on


def known_hardware(constants: FittedConstants) -> dict[str, Hardware]:
    """Return every known GPU by its name, with the figures of its data sheet.

    SXM and OAM parts have one network port each, as in DGX nodes.

    The matmuls' shares of the peak are from Stas Bekman's Machine Learning Engineering. They are
    what the best shape sustains at the power limit, except for the A100's, which is its maximum.
    Attention's shares are FlashAttention-2's (arXiv 2307.08691), which reaches 50% to 73% of the
    peak on an A100, and 335 TFLOP/s on an H100.
    """
    a100 = Hardware(
        "A100",
        memory_bytes=81920 << 20,
        flops=312e12,
        memory_bandwidth=2039e9,
        link_bandwidth=300e9,
        network_bandwidth=25e9,
        fp32_flops=19.5e12,
        efficiency=0.869 * constants.sustained,
        multiprocessors=108,
        attention_efficiency=0.5,
        published_error=PublishedError(runs=95, mean=0.085, low=-0.21, high=0.13),
    )
    a100_40gb = replace(
        a100,
        name="A100-40GB",
        memory_bytes=40960 << 20,
        memory_bandwidth=1555e9,
        published_error=PublishedError(runs=45, mean=0.069, low=-0.13, high=0.01),
    )
    h100 = Hardware(
        "H100",
        memory_bytes=81559 << 20,
        flops=989e12,
        memory_bandwidth=3350e9,
        link_bandwidth=450e9,
        network_bandwidth=50e9,
        fp32_flops=67e12,
        efficiency=0.795 * constants.sustained,
        multiprocessors=132,
        attention_efficiency=0.34,
        published_error=PublishedError(runs=51, mean=0.116, low=-0.20, high=0.10),
    )
    h200 = replace(
        h100,
        name="H200",
        memory_bytes=143771 << 20,
        memory_bandwidth=4800e9,
        efficiency=0.763 * constants.sustained,
        published_error=None,
    )
    b200 = Hardware(
        "B200",
        memory_bytes=183359 << 20,
        flops=2250e12,
        memory_bandwidth=8000e9,
        link_bandwidth=900e9,
        network_bandwidth=50e9,
        fp32_flops=75e12,
        efficiency=0.640 * constants.sustained,
        multiprocessors=148,
        attention_efficiency=0.640 * constants.sustained * ATTENTION_SHARE,
    )
    mi300x = Hardware(
        "MI300X",
        memory_bytes=196592 << 20,
        flops=1307.4e12,
        memory_bandwidth=5300e9,
        link_bandwidth=448e9,
        network_bandwidth=50e9,
        fp32_flops=163.4e12,
        efficiency=0.471 * constants.sustained,
        multiprocessors=304,
        direct_links=7,
        attention_efficiency=0.471 * constants.sustained * ATTENTION_SHARE,
    )
    gpus = [a100, a100_40gb, h100, h200, b200, mi300x]
    gpus += [card.as_hardware() for card in CARDS]
    return {gpu.name: gpu for gpu in gpus}


def _normalized(name: str) -> str:
    """Reduce a GPU's name to the part that tells it from other GPUs.

    The result is the same for "NVIDIA GeForce RTX 4090", "rtx-4090" and "4090", but it is another
    for "4090 D".
    """
    name = re.sub(r"SXM\d?\b|HBM\dE?\b", "", name.upper())
    name = re.sub(r"[^A-Z0-9]", "", name)
    return re.sub("NVIDIA|GEFORCE|TESLA|RTX|GENERATION|AMD|INSTINCT|OAM", "", name)


KNOWN = known_hardware(FITTED)
# One process cannot measure the links between GPUs, so an unknown GPU is assumed to have these.
FALLBACK_GPU = KNOWN["A100"]
ALIASES = {
    "A100 80GB": KNOWN["A100"],
    "H100 80GB": KNOWN["H100"],
    "H200 141GB": KNOWN["H200"],
    "A6000 Ada": KNOWN["RTX 6000 Ada"],
    **{f"{card.name} {card.sold_gigabytes}GB": KNOWN[card.name] for card in CARDS},
}
BY_NORMALIZED_NAME = {_normalized(name): gpu for name, gpu in (KNOWN | ALIASES).items()}


def recognize(device: torch.device) -> Hardware | None:
    """Return the known GPU that `device` is, or None if it is no such GPU."""
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    if _normalized(name) in BY_NORMALIZED_NAME:
        return BY_NORMALIZED_NAME[_normalized(name)]
    if re.search(r"\bA100X?\b", name):
        return KNOWN["A100-40GB" if "40GB" in name else "A100"]
    # H100 and H200 cards for PCIe slots are slower than the SXM parts.
    if "PCIe" in name or "NVL" in name:
        return None
    # With a further word, a card's name is that of another GPU, as in "RTX 4090 Laptop GPU".
    card_names = {card.name for card in CARDS}
    for gpu in KNOWN.values():
        if gpu.name not in card_names and re.search(rf"\b{gpu.name}\b", name):
            return gpu
    return None


def peak_flops_of(device: torch.device) -> float | None:
    """Return the peak that MFU is measured against, or None unless `device` is a known GPU."""
    gpu = recognize(device)
    return gpu.flops if gpu else None


def find_hardware(name: str) -> Hardware:
    """Return the device that `--hardware` names, which is a known GPU or a TOML file."""
    if name.lower().endswith(".toml"):
        return _read_hardware_file(name)
    if _normalized(name) in BY_NORMALIZED_NAME:
        return BY_NORMALIZED_NAME[_normalized(name)]
    # If a name of several words was typed without quotes, the flag has joined them by commas.
    typed = name.replace(",", " ")
    raise UserError(f"unknown --hardware {typed}; give {', '.join(KNOWN)} or a .toml file")


# A value outside these limits is in the wrong unit.
Rate = Annotated[float, Bounds(at_least=1e-6, at_most=10**7)]
MIN_MEMORY_BYTES = 1 << 20
MAX_MEMORY_BYTES = 16 << 40


@dataclass(frozen=True)
class HardwareFile:
    """The keys of a hardware file. Its rates are in TFLOP/s and GB/s."""

    memory: str | int
    tflops: Rate
    memory_bandwidth: Rate
    link_bandwidth: Rate
    name: str | int | None = None
    network_bandwidth: Rate | None = None
    fp32_tflops: Rate | None = None
    efficiency: Annotated[float, Bounds(at_least=1e-6, at_most=1)] = Hardware.efficiency
    multiprocessors: Annotated[int, Bounds(at_least=1, at_most=10**4)] = Hardware.multiprocessors
    direct_links: Annotated[int, Bounds(at_least=1, at_most=10**4)] = Hardware.direct_links


def _read_hardware_file(path: str) -> Hardware:
    """Read a hardware file, whose keys may be spelled with hyphens or with underscores."""
    table: dict[str, object] = {}
    for key, value in read_toml(path, "hardware file").items():
        hyphenated = key.replace("_", "-")
        if hyphenated in table:
            raise UserError(f"hardware file {path}: {hyphenated} is there twice; keep one spelling")
        table[hyphenated] = value
    file = load(HardwareFile, table, f"hardware file {path}", separator="-")
    try:
        memory_bytes = _parse_memory(str(file.memory))
    except ValueError as error:
        raise UserError(f"hardware file {path}: memory {error}") from None
    return Hardware(
        name=" ".join(str(file.name or path).split()),
        memory_bytes=memory_bytes,
        flops=file.tflops * 1e12,
        memory_bandwidth=file.memory_bandwidth * 1e9,
        link_bandwidth=file.link_bandwidth * 1e9,
        network_bandwidth=(file.network_bandwidth or file.link_bandwidth) * 1e9,
        fp32_flops=(file.fp32_tflops or file.tflops / 16) * 1e12,
        efficiency=file.efficiency,
        multiprocessors=file.multiprocessors,
        direct_links=file.direct_links,
        attention_efficiency=ATTENTION_SHARE * file.efficiency,
        is_from_file=True,
    )


def _parse_memory(text: str) -> int:
    """Return a device's memory in bytes. Raise ValueError if no device has such a size."""
    size = parse_size(text)
    if size < MIN_MEMORY_BYTES:
        raise ValueError(f'is {size} bytes; give its unit, as in "80GiB"')
    if size > MAX_MEMORY_BYTES:
        raise ValueError(f"is {format_size(size)}, more than any device has; check its unit")
    return size
