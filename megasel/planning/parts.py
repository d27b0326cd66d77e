# fmt: off
from megasel.costs.parts import ModelGraphs as ModelGraphs  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.parts import PartName as PartName  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.parts import Timings as Timings  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.parts import time_parts as time_parts  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.parts import trace_parts as trace_parts  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.parts import tracing_kernels as tracing_kernels  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.parts import with_deferrable_gradients as with_deferrable_gradients  # noqa: E501, F401, I001, RUF100  # FORWARD
