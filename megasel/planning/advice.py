# fmt: off
from megasel.search.advice import Advisor as Advisor  # noqa: E501, F401, I001, RUF100  # FORWARD
