# fmt: off
from megasel.reporting.plan_report import report_json as as_json  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.reporting.plan_report import report_text as as_text  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.reporting.search_report import nearest_json as nearest_json  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.reporting.search_report import nearest_text as nearest_text  # noqa: E501, F401, I001, RUF100  # FORWARD
