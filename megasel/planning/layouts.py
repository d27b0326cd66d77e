# fmt: off
from megasel.search.layouts import ParallelLayout as Layout  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.search.layouts import SEARCHED as SEARCHED  # noqa: E501, F401, I001, RUF100  # FORWARD
