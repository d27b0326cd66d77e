# fmt: off
from megasel.search.ranking import Progress as Progress  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.search.ranking import Ranked as Ranked  # noqa: E501, F401, I001, RUF100  # FORWARD
