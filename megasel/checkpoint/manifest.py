"""The manifest, `checkpoint.json`, which holds everything in a checkpoint that is not a tensor.

A manifest is checked in three steps as it is read: against its checksum, against the types that
this module declares, and for values that no run can have written.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from megasel import __version__
from megasel.checkpoint.checksums import Checksum, describe_read_error, write_file
from megasel.checkpoint.migrate import migrate
from megasel.checkpoint.stored_flags import CHECKED_GROUPS, stored_flag_problems
from megasel.config.data import TextDocuments
from megasel.config.flag import MAX_INTEGER, Bounds
from megasel.config.model import ModelConfig
from megasel.config.schedules import NonNegativeInt, RateSchedule
from megasel.data.sampling.positions import Mix
from megasel.errors import UserError, raise_problems
from megasel.schema import load

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
METADATA = ".metadata"
TOKENIZER_FOLDER = "tokenizer"
# This key of `Manifest.flags` lists the fields that the command itself gave. Formats 1 and 2 do
# not have it.
GIVEN = "given"
# Any of these names shows that a folder is one of Megatron-LM's own checkpoints.
MEGATRON_FILES = ("mp_rank_00", "mp_rank_00_000", "common.pt", "metadata.json")

# In each pair of progress counters, the first can never exceed the second.
ORDERED_COUNTERS = (
    ("optimizer_steps", "iteration"),
    ("skipped_in_a_row", "iteration"),
    ("iteration", "consumed_samples"),
    ("trained_samples", "consumed_samples"),
    ("optimizer_steps", "trained_samples"),
)
# This table gives the least value of each count in a dataset's position.
POSITION_MINIMUMS = {
    "tokens": 1,
    "seq_length": 1,
    "seed": 0,
    "epochs": 1,
    "passes": 0,
    "before": 0,
    "drawn": 0,
}

Size = Annotated[int, Bounds(at_least=1, below=2**31)]


class DamageError(UserError):
    """A checkpoint is not what was written. An earlier one may still be whole."""


class SavedTokenizer(TypedDict):
    """The types of `Manifest.tokenizer`."""

    version: int
    kind: str
    vocab_size: Size
    eod: NonNegativeInt | None
    prefix: list[NonNegativeInt]
    suffix: list[NonNegativeInt]
    files: dict[str, str]


class SavedOrigin(TypedDict):
    """The types of `Manifest.origin`."""

    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    tokenizer: str | None


class SavedProgress(TypedDict):
    """The types of `Manifest.progress`. `training.progress.Progress` explains the fields."""

    iteration: NonNegativeInt
    consumed_samples: NonNegativeInt
    optimizer_steps: NonNegativeInt
    trained_samples: NonNegativeInt
    loss_scale: Annotated[float, Bounds(above=0)]
    loss_scale_factor: Size
    clean_iterations: NonNegativeInt
    overflows_left: int
    skipped_in_a_row: NonNegativeInt


class SavedFlags(TypedDict):
    """The flags that every format has. Any other flag may be missing, and then has its default."""

    lr: float
    tokenizer_model: str | None
    init_from_hf: str | None
    fp16: bool
    loss_scale: float | None
    mock_data: bool
    data_path: list[str]
    train_data_path: list[str]
    valid_data_path: list[str]
    test_data_path: list[str]


@dataclass(frozen=True)
class Manifest:
    """The content of `checkpoint.json`, in the current format.

    In `Annotated[T, Stored]`, `Stored` is the type that the JSON value is checked against.
    """

    model: ModelConfig
    # This size leaves out the vocabulary's padding.
    vocab_size: Size
    # The run computed in this precision. Tensors are stored in that of its master weights.
    dtype_name: Annotated[str, Literal["float16", "bfloat16", "float32", "float64"]]
    tokenizer: Annotated[dict[str, Any], SavedTokenizer]
    progress: Annotated[dict[str, Any], SavedProgress]
    # These are the run's flags other than the model's, by field name.
    flags: Annotated[dict[str, Any], SavedFlags]
    global_batch_size: Size
    # Mock data and format 1 have no `data_mix`, and store two pairs of [count, fingerprint of the
    # order of that many samples] instead: for the samples consumed, and for the whole run.
    data_order: Annotated[
        list[list[Any]] | None, tuple[tuple[NonNegativeInt, str], tuple[NonNegativeInt, str]] | None
    ]
    # This says where the run ends a document of plain text, whether or not its flags say so.
    text_documents: TextDocuments
    # Under format 1, a change of batch size did not move the end of the learning rate's decay.
    # This is the part of `Config.sample_offset` that such changes caused.
    unscheduled_samples: int = 0
    # This describes the Hugging Face model that the weights came from: see huggingface/origin.py.
    origin: Annotated[dict[str, Any] | None, SavedOrigin | None] = None
    data_mix: Mix | None = None
    # A run that began before format 3 goes on dividing these training paths into documents by
    # the rules of its time: see `migrate._from_format_2`.
    earlier_paths: list[str] = field(default_factory=list)
    files: Annotated[dict[str, Checksum], dict[str, tuple[int, int]]] = field(default_factory=dict)

    @property
    def iteration(self) -> int:
        return self.progress["iteration"]

    @property
    def consumed_samples(self) -> int:
        return self.progress["consumed_samples"]

    @property
    def trained_samples(self) -> int:
        return self.progress["trained_samples"]

    @property
    def has_optimizer(self) -> bool:
        return not self.flags.get("no_save_optim")

    @property
    def imported_name(self) -> str | None:
        """Return the --init-from-hf of the saving job or of an earlier one, if it is known."""
        origin = self.origin or {}
        return self.flags["init_from_hf"] or origin.get("name")

    def may_have_had(self, switch: str) -> bool:
        """Return whether the run's command had this switch, or may have had it unrecorded.

        Formats 1 and 2 did not record the switches that they ignored.
        """
        return bool(self.flags.get(switch, True))


@dataclass(frozen=True)
class SavedCheckpoint:
    """One `iter_*` folder, with the manifest that was read from it."""

    path: Path
    manifest: Manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write `checkpoint.json` into `folder`, with its format version and its checksum."""
    content = {
        "format_version": FORMAT_VERSION,
        "written_by": f"megasel {__version__}",
        **dataclasses.asdict(manifest),
    }
    text = json.dumps(content | {"crc32": _checksum(content)}, indent=1)
    write_file(folder / MANIFEST, text.encode())


def read_manifest(folder: Path) -> Manifest:
    """Read, check and migrate the manifest in `folder`.

    This raises DamageError if the file is not what was written, so that the caller can fall back
    to an earlier checkpoint. Any other problem raises a plain UserError.
    """
    path = folder / MANIFEST
    try:
        manifest = _parse(path)
    except OSError as error:
        damage = describe_read_error(error, path)
        _refuse_megatron_checkpoint(folder)
        raise DamageError(damage) from None
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise DamageError(f"{path} is cut short or garbled") from None

    remedy = "restore the file from a copy, or use another checkpoint"
    raise_problems(f"{path}: {problem}; {remedy}" for problem in _value_problems(manifest, path))
    files = {name: Checksum(*pair) for name, pair in manifest.files.items()}
    return dataclasses.replace(manifest, files=files)


def _parse(path: Path) -> Manifest:
    """Return the file's manifest, checked against its checksum and its types."""
    content = json.loads(path.read_bytes())
    stored_checksum = content.pop("crc32", None)
    # The version is judged first, since a later format may also have another kind of checksum.
    if not _matches_under_a_known_version(content, stored_checksum):
        _refuse_newer_format(path.parent, content["format_version"])
    if stored_checksum != _checksum(content):
        raise DamageError(f"{path} does not match its checksum")

    migrate(content)
    del content["format_version"]
    content.pop("written_by", None)
    _refuse_unknown_model_settings(path.parent, content["model"])
    return load(Manifest, content, str(path))


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _matches_under_a_known_version(content: dict[str, Any], stored_checksum: Any) -> bool:
    """Return whether the checksum is right once the version is set to one that is known.

    This tells a newer format from damage to the version's own digit.
    """
    for version in range(1, FORMAT_VERSION + 1):
        if stored_checksum == _checksum(content | {"format_version": version}):
            return True
    return False


def _refuse_newer_format(folder: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format version {version}, but megasel {__version__} reads "
            f"only up to version {FORMAT_VERSION}; upgrade megasel"
        )


def _refuse_unknown_model_settings(folder: Path, settings: dict[str, Any]) -> None:
    known = {each.name for each in dataclasses.fields(ModelConfig)}
    unknown = sorted(settings.keys() - known)
    if unknown:
        raise UserError(
            f"the model in {folder} has settings that megasel {__version__} does not know "
            f"({', '.join(unknown)}); upgrade megasel"
        )


def _refuse_megatron_checkpoint(folder: Path) -> None:
    if any((folder / name).exists() for name in MEGATRON_FILES):
        raise UserError(
            f"{folder} is one of Megatron-LM's own checkpoints, which megasel does not read; "
            "convert it to a Hugging Face model and give that to --init-from-hf"
        ) from None


def _value_problems(manifest: Manifest, path: Path) -> Iterator[str]:
    """Yield what no run can have written, although each value is of the right type."""
    yield from _flag_problems(manifest)
    if not isinstance(manifest.imported_name, str | None):
        yield "origin.name is not text"
    yield from _counter_problems(manifest.progress)
    yield from _schedule_problems(manifest.progress, path)

    tokenizer = manifest.tokenizer
    highest_token = max([tokenizer["eod"] or 0, *tokenizer["prefix"], *tokenizer["suffix"]])
    if highest_token >= manifest.vocab_size:
        yield f"the tokenizer adds token {highest_token}, but vocab_size is {manifest.vocab_size}"

    if manifest.data_mix is None and manifest.data_order is None:
        yield "it has neither data_mix nor data_order"
    if manifest.data_mix:
        yield from _mix_problems(manifest.data_mix, manifest.consumed_samples)
    yield from _file_problems(manifest)


def _flag_problems(manifest: Manifest) -> Iterator[str]:
    """Yield the problems of the model's flags and the run's."""
    # The model's flags can be judged together only if each of them is valid by itself.
    model_problems = list(stored_flag_problems(ModelConfig, vars(manifest.model), "model"))
    yield from model_problems or manifest.model.problems()

    for group in CHECKED_GROUPS:
        yield from stored_flag_problems(group, manifest.flags, "flags")
    given = manifest.flags.get(GIVEN, [])
    if not (isinstance(given, list) and all(isinstance(name, str) for name in given)):
        yield f"flags.{GIVEN} is not a list of names"


def _counter_problems(progress: dict[str, Any]) -> Iterator[str]:
    for part, whole in ORDERED_COUNTERS:
        if progress[part] > progress[whole]:
            yield f"progress.{part} is {progress[part]}, but {whole} is only {progress[whole]}"


def _schedule_problems(progress: dict[str, Any], path: Path) -> Iterator[str]:
    """Yield the problems of the learning-rate schedule, if the checkpoint stores one."""
    if progress.get("schedule") is None:
        return
    schedule = load(RateSchedule, progress["schedule"], f"{path}: progress.schedule")
    has_decay = schedule.decay_start < schedule.decay_end
    if schedule.warmup_end != schedule.decay_end and not has_decay:
        yield "progress.schedule has a decay that ends before it starts"

    starts_too_late = (schedule.counts_from or 0) > progress["consumed_samples"]
    if schedule.start:
        for counter in ("iteration", "consumed_samples", "trained_samples"):
            if getattr(schedule.start, counter) > progress[counter]:
                starts_too_late = True
    if starts_too_late:
        yield "progress.schedule starts after the checkpoint"


def _mix_problems(mix: Mix, consumed_samples: int) -> Iterator[str]:
    """Yield the problems of the stored position in the data."""
    if not 0 <= mix.start <= consumed_samples:
        yield f"data_mix.start is {mix.start}, but the run has consumed {consumed_samples} samples"
    weights = [1.0] if mix.weights is None else mix.weights
    if len(weights) != len(mix.groups) or not all(mix.groups):
        yield "data_mix does not have one group of datasets for each weight"
    if min(weights, default=0) <= 0:
        yield "data_mix.weights must be above 0"

    for position in mix.all_positions:
        dataset = repr(position.name)
        for name, minimum in POSITION_MINIMUMS.items():
            count = getattr(position, name)
            if not minimum <= count <= MAX_INTEGER:
                yield f"data_mix has {name} {count} for {dataset}, which is out of range"
        if position.before > position.drawn:
            yield f"data_mix has drawn {position.drawn} for {dataset}, but {position.before} before"

    earlier_uses = mix.history.uses if mix.history else ()
    for use in (*mix.all_positions, *earlier_uses):
        if not 0 <= use.first_sequence <= use.end_sequence <= MAX_INTEGER:
            yield f"data_mix has no possible range of sequences for {use.name!r}"


def _file_problems(manifest: Manifest) -> Iterator[str]:
    """Yield the files that lie outside the checkpoint's folder, or that would go unchecked."""
    tokenizer_files = manifest.tokenizer["files"]
    for name in (*manifest.files, *tokenizer_files):
        leaves_folder = any(part in ("", ".", "..") for part in name.split("/"))
        if leaves_folder or not name.isprintable():
            yield f"the file {name!r} is not inside the checkpoint's folder"

    needed = [METADATA] + [f"{TOKENIZER_FOLDER}/{name}" for name in tokenizer_files]
    for name in needed:
        if name not in manifest.files:
            yield f"files has no checksum for {name!r}"
