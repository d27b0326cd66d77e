"""The pipeline schedule and layer split that `auto` chose before a checkpoint.

`auto` decides by measured times, so a resumed job might choose otherwise, and would then round
differently. The checkpoint therefore stores the choice, and a resume in the same layout keeps it.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, cast

from megasel.checkpoint.manifest import MANIFEST
from megasel.checkpoint.stored_flags import with_defaults
from megasel.config.parallel import STAGE_FIELDS, ScheduleName
from megasel.config.run import Config
from megasel.recompute.plan import Plan
from megasel.runspec.spec import RunSpec
from megasel.schema import load

# The choice is stored under this key of the manifest's `progress`.
PROGRESS_KEY = "pipeline"
# These are the flags that may be `auto`.
AUTO_FIELDS = ("pipeline_schedule", "pipeline_layer_split")
# Together with the world size, these make up the layout for which the choice was made.
LAYOUT_FIELDS = (
    *AUTO_FIELDS,
    *STAGE_FIELDS,
    "tensor_model_parallel_size",
    "context_parallel_size",
    "pipeline_model_parallel_size",
    "micro_batch_size",
)


@dataclass(frozen=True)
class SavedPipelineSchedule:
    """The choice as a checkpoint stores it."""

    schedule: ScheduleName
    # This lists the number of layers in each chunk.
    split: list[int]
    world_size: int


def pipeline_schedule_to_save(spec: RunSpec, plan: Plan) -> dict[str, Any]:
    """Return the entry for a checkpoint's `progress`, or nothing if `auto` chose nothing."""
    has_auto = any(spec.flags_to_save[name] == "auto" for name in AUTO_FIELDS)
    if not has_auto or len(plan.split) == 1:
        return {}
    chosen = SavedPipelineSchedule(
        schedule=cast(ScheduleName, plan.schedule),
        split=list(plan.split),
        world_size=spec.config.world_size,
    )
    return {PROGRESS_KEY: asdict(chosen)}


def with_saved_pipeline_schedule(spec: RunSpec) -> Config | None:
    """Return the flags with the saved choice in place of `auto`, if the layout is the same."""
    checkpoint = spec.start.checkpoint
    if not (checkpoint and spec.start.resumes and PROGRESS_KEY in checkpoint.manifest.progress):
        return None
    stored = checkpoint.manifest.progress[PROGRESS_KEY]
    chosen = load(SavedPipelineSchedule, stored, str(checkpoint.path / MANIFEST))

    saved_flags = with_defaults(checkpoint.manifest.flags)
    has_same_flags = all(saved_flags[name] == spec.flags_to_save[name] for name in LAYOUT_FIELDS)
    if not has_same_flags or chosen.world_size != spec.config.world_size:
        return None
    parallel = spec.config.parallel.as_planned(chosen.schedule, chosen.split)
    return replace(spec.config, parallel=parallel)
