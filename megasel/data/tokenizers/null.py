# fmt: off
from megasel.data.tokenizers.base import NullTokenizer as NullTokenizer  # noqa: E501, F401, I001, RUF100  # FORWARD
