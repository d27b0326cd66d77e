import pytest

from megasel.recompute.capture.head import source


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Give even the tests' tiny models lazy logits, in several pieces."""
    monkeypatch.setitem(source.PIECE_ELEMENTS, "cpu", 512)
