"""What a stage is charged for the memory that it holds beyond the prediction."""

import pytest

from megasel.planning.prediction import MissedMemory

pytestmark = pytest.mark.quick


def test_growth_is_expected_again_only_once_it_has_repeated():
    missed = MissedMemory(live_bytes=100)
    missed.after_iteration(excess=0, live_bytes=110)
    assert missed.bytes == 10
    missed.after_iteration(excess=0, live_bytes=120)
    assert missed.bytes == 20 + 10
    missed.after_iteration(excess=0, live_bytes=120)
    assert missed.bytes == 20


def test_a_phase_that_comes_again_is_charged_only_beyond_its_highest_peak():
    missed = MissedMemory(live_bytes=100)
    missed.after_phase("saving", peak_bytes=500, excess=30, live_bytes=100)
    assert missed.bytes == 30
    # A leaner plan has lowered the prediction, but not the phase's peak.
    missed.after_phase("saving", peak_bytes=500, excess=60, live_bytes=100)
    assert missed.bytes == 30
    missed.after_phase("saving", peak_bytes=550, excess=110, live_bytes=100)
    assert missed.bytes == 50
