# fmt: off
from megasel.recompute.tape.timing import Stall as Stall  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.recompute.tape.timing import with_times as with_times  # noqa: E501, F401, I001, RUF100  # FORWARD
