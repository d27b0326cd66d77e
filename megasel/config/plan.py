"""The flags that `megasel plan` takes besides those of training."""

from dataclasses import dataclass

from megasel.config.flag import flag


@dataclass(frozen=True)
class PlanConfig:
    """Planning."""

    world_size: int | None = flag(
        None, "Ranks in the job. Default: TP x PP.", at_least=1, at_most=2**22
    )
    hardware: str | None = flag(
        None,
        "A100, H100, H200, or a TOML file that describes a GPU. Default: measure this machine.",
        metavar="NAME",
    )
    json: bool = flag(False, "Print one JSON object instead of tables.")
    plot: str | None = flag(None, "Draw memory against time into this file.", metavar="F.png")
