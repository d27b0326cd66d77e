# fmt: off
from megasel.sizes import format_size as format_size  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.sizes import parse_size as parse_size  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.sizes import size_argument as size_argument  # noqa: E501, F401, I001, RUF100  # FORWARD
