"""Durations as text."""

import pytest

from megasel.tables import format_seconds


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 us"),
        (4.567e-8, "0.0457 us"),
        (9.996e-7, "1.00 us"),
        (1.234e-5, "12.3 us"),
        (4.56e-4, "456 us"),
        (0.0123, "12.30 ms"),
        (75, "75.00 s"),
    ],
)
def test_a_duration_keeps_three_digits(seconds, text):
    assert format_seconds(seconds) == text
