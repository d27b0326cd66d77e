# fmt: off
from megasel.data.sampling.samples import Samples as Samples  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.data.sampling.samples import ChosenSamples as ChosenSamples  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.data.sampling.samples import MockSamples as MockSamples  # noqa: E501, F401, I001, RUF100  # FORWARD
