# fmt: off
from megasel.runspec.resume import as_restarted as as_restarted  # noqa: E501, F401, I001, RUF100  # FORWARD
