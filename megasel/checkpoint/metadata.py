# fmt: off
from megasel.checkpoint.storage import check_metadata as check_metadata  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.checkpoint.storage import read_metadata as read_metadata  # noqa: E501, F401, I001, RUF100  # FORWARD
