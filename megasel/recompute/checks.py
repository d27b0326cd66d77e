# fmt: off
from megasel.recompute.tape.checks import Call as Call  # noqa: E501, F401, I001, RUF100  # FORWARD
