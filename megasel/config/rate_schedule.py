# fmt: off
from megasel.config.schedules import NonNegativeInt as Count  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import FIELDS_UNUSED_IN_ANNEAL as IDLE_IN_ANNEAL  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import RateSchedule as RateSchedule  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import SCHEDULE_FIELDS as SCHEDULE_FIELDS  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import ScheduleStart as ScheduleStart  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import WARMUP_FIELDS as WARMUP_FIELDS  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.schedules import NonNegativeFloat as Amount  # noqa: E501, F401, I001, RUF100  # FORWARD
