"""Parsing and formatting sizes in bytes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megasel.sizes import format_size, parse_size, size_argument


@pytest.mark.quick
def test_a_size_is_parsed_in_its_unit():
    sizes = ["70GiB", "900MiB", "8GB", "1.5 kib", "123"]
    assert list(map(parse_size, sizes)) == [70 << 30, 900 << 20, 8 * 10**9, 1536, 123]


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (-3 << 20, "-3.0 MiB"), (5 << 40, "5.0 TiB")],
)
def test_a_size_is_shown_in_the_largest_unit_that_it_fills(size, text):
    assert format_size(size) == text


@given(st.integers(1, 1 << 42))
def test_a_suggested_size_is_never_too_small(size):
    assert size <= parse_size(size_argument(size)) <= 1.011 * size
