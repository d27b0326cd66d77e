# fmt: off
from megasel.config.schedules import BatchSizes as BatchSizes  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import Ramp as Ramp  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import TokenSchedule as Steps  # noqa: E501, F401, I001, RUF100  # FORWARD
