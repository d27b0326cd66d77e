# fmt: off
from megasel.parallel.step_gather import GatheredField as Question  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.parallel.step_gather import StepGather as Poll  # noqa: E501, F401, I001, RUF100  # FORWARD
