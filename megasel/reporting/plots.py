# fmt: off
from megasel.reporting.plan_plot import save_plot as save_plot  # noqa: E501, F401, I001, RUF100  # FORWARD
