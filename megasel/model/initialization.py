"""Moved."""

# fmt: off
from megasel.model.weights import initialize as initialize  # noqa: E501, F401, I001, RUF100  # FORWARD
