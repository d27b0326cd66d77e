"""The known GPUs, by the names that people type and that CUDA gives."""

import pytest
import torch

from megasel.config.commands import PlanConfig
from megasel.config.flag import flags_of
from megasel.costs.hardware import CARDS, KNOWN, find_hardware, recognize
from megasel.errors import UserError
from tests.ranks import ROOT

DEVICE_NAMES = {
    "NVIDIA GeForce RTX 3090": "RTX 3090",
    "GeForce RTX 3090": "RTX 3090",
    "NVIDIA GeForce RTX 4090": "RTX 4090",
    "NVIDIA GeForce RTX 5090": "RTX 5090",
    "NVIDIA A10": "A10",
    "NVIDIA A10G": "A10G",
    "NVIDIA L4": "L4",
    "NVIDIA RTX A5000": "RTX A5000",
    "NVIDIA RTX A6000": "RTX A6000",
    "NVIDIA RTX 6000 Ada Generation": "RTX 6000 Ada",
    "NVIDIA A40": "A40",
    "NVIDIA L40": "L40",
    "NVIDIA L40S": "L40S",
    "NVIDIA A100-SXM4-40GB": "A100-40GB",
    "NVIDIA A100-SXM4-80GB": "A100",
    "NVIDIA H100 80GB HBM3": "H100",
    "NVIDIA B200": "B200",
    "AMD Instinct MI300X": "MI300X",
}
TYPED_NAMES = {
    "4090": "RTX 4090",
    "rtx4090": "RTX 4090",
    "RTX-3090": "RTX 3090",
    "RTX_4090_24GB": "RTX 4090",
    "a6000": "RTX A6000",
    "A5000": "RTX A5000",
    "6000ada": "RTX 6000 Ada",
    "A6000 Ada": "RTX 6000 Ada",
    "l40s": "L40S",
    "a100-80gb": "A100",
    "H100 SXM": "H100",
}
OTHER_GPUS = [
    "NVIDIA GeForce RTX 3090 Ti",
    "NVIDIA GeForce RTX 4090 D",
    "NVIDIA GeForce RTX 4090 Laptop GPU",
    "NVIDIA RTX A5000 Laptop GPU",
    "Quadro RTX 6000",
    "NVIDIA RTX 5000 Ada Generation",
    "NVIDIA RTX A4000",
    "NVIDIA RTX A400",
    "NVIDIA RTX A1000",
    "NVIDIA A10-4Q",
    "NVIDIA L40S-24Q",
    "NVIDIA H100 PCIe",
    "NVIDIA GB200",
]


def recognized(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    return recognize(torch.device("cuda"))


@pytest.mark.quick
def test_a_devices_own_name_finds_it(monkeypatch):
    for name, known in DEVICE_NAMES.items():
        assert recognized(monkeypatch, name) == find_hardware(name) == KNOWN[known], name


def test_typed_names_find_it_with_or_without_quotes():
    (flag,) = (each for each in flags_of(PlanConfig) if each.field == "hardware")
    for name, known in (TYPED_NAMES | {name: name for name in KNOWN}).items():
        for typed in ([name], name.split()):
            assert find_hardware(flag.convert(typed)) == KNOWN[known], name
    assert all(name in flag.help for name in KNOWN)


@pytest.mark.parametrize("name", OTHER_GPUS)
def test_a_similar_name_is_another_gpu(monkeypatch, name):
    assert recognized(monkeypatch, name) is None
    with pytest.raises(UserError, match=f"unknown --hardware {name};"):
        find_hardware(name)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_a_cards_figures_agree_with_its_architecture_and_the_manual(card):
    # These multiprocessors have 128 fp32 lanes, which do 2 FLOPs in a cycle.
    gigahertz = card.fp32_tflops * 1e3 / (card.multiprocessors * 256)
    assert 1.6 < gigahertz < 2.6
    # Their tensor cores are 4 times as fast, or only twice where fp32 sums are throttled.
    is_throttled = card.name in ("RTX 3090", "RTX 4090", "RTX 5090", "A10G", "L40")
    assert card.tflops / card.fp32_tflops == pytest.approx(2 if is_throttled else 4, rel=0.02)
    assert 0.91 < card.mebibytes / (card.sold_gigabytes * 1024) < 1
    assert KNOWN[card.name].published_error is None
    row = f"| `{card.name}` | {card.mebibytes / 1024:.1f} | {card.tflops:.0f} |"
    assert row in (ROOT / "docs" / "layouts.md").read_text()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('memory = "24000TiB"', "more than any device has"),
        ('memory = "24GiB"\nlink_bandwidth = 300', "link-bandwidth is there twice"),
    ],
)
def test_absurd_files_are_refused(tmp_path, lines, message):
    path = tmp_path / "gpu.toml"
    path.write_text(f"tflops = 100\nmemory-bandwidth = 900\nlink-bandwidth = 32\n{lines}")
    with pytest.raises(UserError, match=message):
        find_hardware(str(path))
