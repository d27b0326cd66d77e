# fmt: off
from megasel.recompute.backward import DeferredGradients as Pending  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.recompute.backward import WeightGradients as WeightGradients  # noqa: E501, F401, I001, RUF100  # FORWARD
