# fmt: off
from megasel.search.dry_run import DryRun as DryRun  # noqa: E501, F401, I001, RUF100  # FORWARD
