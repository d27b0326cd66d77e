# fmt: off
from megasel.planning.prediction import MissedMemory as MissedMemory  # noqa: E501, F401, I001, RUF100  # FORWARD
