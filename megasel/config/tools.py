# fmt: off
from megasel.config.logs import ProfileConfig as ProfileConfig  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.logs import WandbConfig as WandbConfig  # noqa: E501, F401, I001, RUF100  # FORWARD
