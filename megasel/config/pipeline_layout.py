# fmt: off
from megasel.config.layer_split import parse_pipeline_layout as parse_layout  # noqa: E501, F401, I001, RUF100  # FORWARD
