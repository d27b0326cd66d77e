# fmt: off
from megasel.reporting.console import Summary as Summary  # noqa: E501, F401, I001, RUF100  # FORWARD
