# fmt: off
from megasel.config.training import LossConfig as LossConfig  # noqa: E501, F401, I001, RUF100  # FORWARD
