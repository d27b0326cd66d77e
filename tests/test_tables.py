"""Tables and durations as text."""

import pytest

from megasel.tables import format_seconds, format_table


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


@pytest.mark.quick
def test_a_table_aligns_names_left_and_numbers_right():
    table = format_table([["op", "bytes"], ["attention", "7"]])
    assert table.splitlines() == ["  op         bytes", "  ---------  -----", "  attention      7"]
