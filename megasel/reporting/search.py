# fmt: off
from megasel.reporting.search_report import ProgressLines as ProgressLines  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.reporting.search_report import command_text as command_text  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.reporting.search_report import layouts_json as layouts_json  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.reporting.search_report import ranking_text as ranking_text  # noqa: E501, F401, I001, RUF100  # FORWARD
