# fmt: off
from megasel.checkpoint.migrate import migrate as upgrade  # noqa: E501, F401, I001, RUF100  # FORWARD
