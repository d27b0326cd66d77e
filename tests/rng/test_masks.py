import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megasel.rng.masks import DropoutRate, Span, keep_mask, spans_across
from megasel.rng.streams import fill_normal
from megasel.rng.tracker import RandomSite, RNGTracker

CPU, RATE = torch.device("cpu"), DropoutRate(0.3)
KEYS = [RNGTracker(0).key("test", index) for index in range(3)]


@given(st.integers(0, 149), st.integers(1, 150))
def test_any_part_of_a_mask_can_be_drawn_alone(start, length):
    length = min(length, 150 - start)
    whole = keep_mask([Span(key, 0, 50) for key in KEYS], RATE, CPU)
    part = keep_mask(spans_across(KEYS, 50, start, length), RATE, CPU)
    assert torch.equal(part, whole[start : start + length])


@pytest.mark.parametrize("probability", [1e-4, 0.1, 0.5, 0.99])
def test_dropout_keeps_its_share_and_the_mean(probability):
    rate, count = DropoutRate(probability), 1 << 21
    kept = keep_mask([Span(KEYS[0], 0, count)], rate, CPU).double().mean().item()
    noise = 4 * (probability * (1 - probability) / count) ** 0.5
    assert kept == pytest.approx(1 - probability, abs=noise + 2**-17)
    assert kept * rate.scale == pytest.approx(1, abs=noise * rate.scale)


def test_seeds_samples_layers_sites_and_parts_are_independent():
    masks = [
        keep_mask(
            [Span(RandomSite(RNGTracker(seed), (sample,), layer, name).keys(part)[0], 0, 1 << 16)],
            RATE,
            CPU,
        )
        for seed, sample, layer, name, part in itertools.product(
            (1, 2), (0, 1), (0, 1), "ab", (0, 64)
        )
    ]
    masks.append(masks[0].roll(1))
    correlations = torch.corrcoef(torch.stack(masks).double()) - torch.eye(len(masks))
    assert correlations.abs().max() < 5 / 256


@pytest.mark.quick
def test_the_streams_stay_as_released():
    """A change here would give every resumed run other masks."""
    assert (
        RNGTracker(1234).key("dropout", 0, 0, "attn.mask", 0) == 0xA6B4BB783B0942DD966076CB66B964A8
    )
    mask = keep_mask([Span(KEYS[0], 5, 16)], RATE, CPU)
    assert "".join(map(str, mask.tolist())) == "1110100110101011"


@given(st.integers(0, 9), st.integers(1, 10), st.integers(0, 6), st.integers(1, 7))
def test_any_block_of_a_weight_can_be_drawn_alone(row, rows, column, columns):
    whole = torch.empty(10, 7)
    fill_normal(whole, KEYS[0], (0, 0), 7, 0.5)
    expected = whole[row : row + rows, column : column + columns]
    block = torch.empty_like(expected)
    fill_normal(block, KEYS[0], (row, column), 7, 0.5)
    assert torch.equal(block, expected)


def test_weights_are_normal():
    values = torch.empty(1000, 300, dtype=torch.float64)
    fill_normal(values, KEYS[1], (0, 0), 300, 2.0)
    moments = [(values / 2).pow(power).mean().item() for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.06)
