# fmt: off
from megasel.data.sampling.mixing import MixChanges as MixChanges  # noqa: E501, F401, I001, RUF100  # FORWARD
