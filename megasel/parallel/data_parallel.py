# fmt: off
from megasel.parallel.fsdp import Replica as Replica  # noqa: E501, F401, I001, RUF100  # FORWARD
