# fmt: off
from megasel.pipeline.transfers import transfer_seconds as transfer_seconds  # noqa: E501, F401, I001, RUF100  # FORWARD
