"""Reading an older manifest as a current one, so that an old run resumes as the run that it was.

Where a default has changed between two formats, the migration records the value that the old run
had. Three things cannot be migrated from the manifest alone, and are handled where they are used:

- A learning-rate schedule that was not stored is rebuilt from the flags, in `runspec/resume.py`.
- Flags that formats 1 and 2 ignored stay without effect, also in `runspec/resume.py`.
- Format 1's fingerprint of the data order is checked against the data, in `training/data.py`.
"""

from os.path import expanduser
from typing import Any


def migrate(content: dict[str, Any]) -> None:
    """Bring the JSON of `checkpoint.json` to the current format, in place. No file changes."""
    if content["format_version"] == 1:
        _from_format_1(content)
    if content["format_version"] == 2:
        _from_format_2(content)


def _from_format_1(content: dict[str, Any]) -> None:
    """Turn format 1 into format 2."""
    flags = content["flags"]
    progress = content["progress"]
    content["format_version"] = 2

    # Format 1 ignored --ckpt-step.
    flags["ckpt_step"] = None
    flags.setdefault("apex_norms", False)
    progress["skipped_in_a_row"] = 0

    # A change of batch size did not move the end of the learning rate's decay.
    scheduled_samples = progress["iteration"] * content["global_batch_size"]
    content["unscheduled_samples"] = progress["consumed_samples"] - scheduled_samples

    # GELU was exact unless --openai-gelu was given, and a warm-up started at 0.
    content["model"]["no_bias_gelu_fusion"] = True
    flags["lr_warmup_init"] = 0.0

    # A document of plain text ended at each blank line, and there was no flag for it.
    content["text_documents"] = "paragraph"
    flags["text_documents"] = None
    flags["data_cache_size"] = None

    # Paths were recorded with their ~, and a restarted job compares them with its own.
    for name, value in flags.items():
        flags[name] = _with_home_expanded(value)

    # No tokenizer added tokens around a document, and nothing was kept of an imported model.
    content["tokenizer"] |= {"prefix": [], "suffix": []}
    content["origin"] = None


def _from_format_2(content: dict[str, Any]) -> None:
    """Turn format 2 into format 3."""
    flags = content["flags"]
    content["format_version"] = 3

    # Folders and tables gave other documents, and documents ended at every end token. The run goes
    # on reading its training paths in that way.
    earlier_paths = [*flags["data_path"], *flags["train_data_path"]]
    for name in ("data_args_path", "per_split_data_args_path"):
        if flags.get(name):
            earlier_paths.append(flags[name])
    content["earlier_paths"] = earlier_paths

    # Under fp16, the 16-bit gradients had the loss scale times the number of replicas. The files
    # tell the number of ranks, since each rank wrote one file of tensors, even an empty one.
    world_size = sum(name.endswith(".distcp") for name in content["files"])
    model_ranks = flags["tensor_model_parallel_size"] * flags["pipeline_model_parallel_size"]
    loss_scale_factor = 1
    if flags["fp16"]:
        loss_scale_factor = max(1, world_size // model_ranks)
    content["progress"]["loss_scale_factor"] = loss_scale_factor


def _with_home_expanded(value: Any) -> Any:
    """Return a flag's value with each leading ~ replaced by the home folder."""
    if isinstance(value, list):
        return [_with_home_expanded(item) for item in value]
    if isinstance(value, str):
        return expanduser(value)  # noqa: PTH111 (Path would drop a final slash)
    return value
