# fmt: off
from megasel.costs.machine import Machine as Machine  # noqa: E501, F401, I001, RUF100  # FORWARD
