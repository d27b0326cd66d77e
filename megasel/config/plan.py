# fmt: off
from megasel.config.commands import PlanConfig as PlanConfig  # noqa: E501, F401, I001, RUF100  # FORWARD
