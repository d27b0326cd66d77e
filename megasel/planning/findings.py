# fmt: off
from megasel.search.findings import Findings as Findings  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.search.findings import Source as Source  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.search.findings import Unchosen as Unchosen  # noqa: E501, F401, I001, RUF100  # FORWARD
