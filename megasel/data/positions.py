# fmt: off
from megasel.data.sampling.positions import Mix as Mix  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.data.sampling.positions import Position as Position  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.data.sampling.positions import History as History  # noqa: E501, F401, I001, RUF100  # FORWARD
