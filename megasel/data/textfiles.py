# fmt: off
from megasel.data.messages import first_few as first_few  # noqa: E501, F401, I001, RUF100  # FORWARD
