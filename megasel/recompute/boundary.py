# fmt: off
from megasel.recompute.backward import graph_input as graph_input  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.recompute.backward import graph_output as graph_output  # noqa: E501, F401, I001, RUF100  # FORWARD
