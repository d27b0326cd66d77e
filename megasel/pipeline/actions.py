# fmt: off
from megasel.pipeline.action import Action as Action  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.pipeline.simulation import Dependencies as Dependencies  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.pipeline.simulation import SimulatedAction as Pass  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.pipeline.simulation import TimedAction as Timed  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.pipeline.simulation import Timing as Timing  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.pipeline.simulation import with_holdings as with_holdings  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.pipeline.simulation import with_recomputation as with_replays  # noqa: E501, F401, I001, RUF100  # FORWARD
