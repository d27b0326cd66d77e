# fmt: off
from megasel.data.sampling.samples import OnePass as OnePass  # noqa: E501, F401, I001, RUF100  # FORWARD
