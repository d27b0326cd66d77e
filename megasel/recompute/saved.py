# fmt: off
from megasel.recompute.store import Recipe as FunctionRecipe  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.recompute.store import Handle as Handle  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.recompute.store import digest_of as digest_of  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.recompute.store import never_unpacked as never_unpacked  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.recompute.store import rebuild as rebuild  # noqa: E501, F401, I001, RUF100  # FORWARD
