# fmt: off
from megasel.data.sources import blend_words as blend_words  # noqa: E501, F401, I001, RUF100  # FORWARD
