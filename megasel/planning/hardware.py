# fmt: off
from megasel.costs.hardware import Hardware as Hardware  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.hardware import KNOWN as KNOWN  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.hardware import LIKE_UNKNOWN_GPU as LIKE_UNKNOWN_GPU  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.hardware import PublishedError as PublishedError  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.hardware import find_hardware as find_hardware  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.hardware import peak_flops_of as peak_flops_of  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.costs.hardware import recognize as recognize  # noqa: E501, F401, I001, RUF100  # FORWARD
