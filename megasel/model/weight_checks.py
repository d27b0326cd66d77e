"""Moved."""

# fmt: off
from megasel.model.weights import check_weights as check_weights  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.model.weights import partial_gradients as partial_gradients  # noqa: E501, F401, I001, RUF100  # FORWARD
