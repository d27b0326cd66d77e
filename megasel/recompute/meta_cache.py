# fmt: off
from megasel.recompute.tape.meta_cache import MetaCache as MetaCache  # noqa: E501, F401, I001, RUF100  # FORWARD
