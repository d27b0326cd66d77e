# fmt: off
from megasel.costs.machine import Rates as Rates  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.machine import UNTIMED as UNTIMED  # noqa: E501, F401, I001, RUF100  # FORWARD
