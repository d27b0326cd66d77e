# fmt: off
from megasel.config.commands import PREPROCESS_GROUPS as GROUPS  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.commands import PreprocessConfig as PreprocessConfig  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.config.commands import parse_preprocess as parse_preprocess  # noqa: E501, F401, I001, RUF100  # FORWARD
