# fmt: off
from megasel.checkpoint.blocks import StagingBuffer as Staging  # noqa: E501, F401, I001, RUF100  # FORWARD
