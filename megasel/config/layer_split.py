"""Dividing the layers into pipeline chunks, in each of the ways that the flags can ask for.

A chunk is a run of consecutive layers, which Megatron calls a virtual stage. A stage has one
chunk, or several if the pipeline is interleaved. A split is the number of layers in each chunk, in
the order of the model. A function that cannot make a split raises ValueError with a message.
"""

import re
from collections.abc import Sequence
from typing import Literal

from megasel.config.flag import flag_name

# The fields of `ParallelConfig` for Megatron's flags that divide the layers.
LAYERS_PER_CHUNK_FIELD = "num_layers_per_virtual_pipeline_stage"
CHUNKS_PER_STAGE_FIELD = "num_virtual_stages_per_pipeline_rank"
FIRST_STAGE_FIELD = "decoder_first_pipeline_num_layers"
LAST_STAGE_FIELD = "decoder_last_pipeline_num_layers"
ACCOUNT_FOR_EMBEDDING_FIELD = "account_for_embedding_in_pipeline_split"
ACCOUNT_FOR_LOSS_FIELD = "account_for_loss_in_pipeline_split"
END_STAGE_FIELDS = (FIRST_STAGE_FIELD, LAST_STAGE_FIELD)
ACCOUNT_FOR_FIELDS = (ACCOUNT_FOR_EMBEDDING_FIELD, ACCOUNT_FOR_LOSS_FIELD)

MAX_LAYOUT_LETTERS = 1 << 13
_REPEATED_GROUP = r"\((?P<text>[^()]+)\)\*(?P<times>[0-9]{1,9})"
_REPEATED_LETTER = r"(?P<text>[^)])\*(?P<times>[0-9]{1,9})"
_REMEDY = "change a count, or spell the chunks out with --pipeline-model-parallel-layout"


def parse_layer_split(text: str) -> tuple[int, ...] | Literal["auto"]:
    """Parse a --pipeline-layer-split, which is `auto` or counts such as `5,3`."""
    if text == "auto":
        return "auto"
    counts = [count.strip() for count in text.split(",")]
    if not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise ValueError("must be auto, or each stage's layer count (1 or more), such as 5,3")
    return tuple(map(int, counts))


def parse_pipeline_layout(text: str) -> tuple[int, ...]:
    """Return the split in a --pipeline-model-parallel-layout, such as `Et*3|(tt|)*2,L`."""
    text = text.replace(",", "")
    _check_layout_length(len(text))
    for pattern in (_REPEATED_GROUP, _REPEATED_LETTER):
        text = re.sub(pattern, _write_out_repeat, text)
        _check_layout_length(len(text))
    if "m" in text:
        raise ValueError("has an m, but megasel does not support multi-token prediction")
    if not re.fullmatch(r"E[t|]*L", text):
        raise ValueError(
            "must be E, then a t for each layer and a | between chunks, then L; t*3 and (t|)*3 "
            "repeat, as in 'Et*3|(tt|)*2,L'"
        )
    if "||" in text:
        raise ValueError("has an empty chunk; give each a layer, the embedding or the loss")
    return tuple(chunk.count("t") for chunk in text.split("|"))


def _write_out_repeat(match: re.Match[str]) -> str:
    times = int(match["times"])
    _check_layout_length(len(match["text"]) * times)
    return match["text"] * times


def _check_layout_length(letters: int) -> None:
    if letters > MAX_LAYOUT_LETTERS:
        raise ValueError(f"is over {MAX_LAYOUT_LETTERS:,} letters long when written out")


def v_schedule_split(layers_by_stage: Sequence[int]) -> tuple[int, ...]:
    """Halve each stage's layers into the two chunks that it has under the `v` schedule.

    That schedule runs the chunks down through the stages and back up. Of an odd count, the chunk
    on the way down gets the extra layer, because it is further from the loss.
    """
    down = [count - count // 2 for count in layers_by_stage]
    up = [count // 2 for count in reversed(layers_by_stage)]
    return (*down, *up)


def equal_split(
    layers: int,
    *,
    stages: int,
    chunks_per_stage: int,
    layers_per_chunk: int | None,
    counts_embedding: bool,
    counts_loss: bool,
) -> tuple[int, ...]:
    """Return equal chunks, where the embedding and the loss may each take the place of a layer."""
    total = layers
    description = f"--num-layers {layers}"
    if counts_embedding:
        total += 1
        description += f", plus 1 for {flag_name(ACCOUNT_FOR_EMBEDDING_FIELD)}"
    if counts_loss:
        total += 1
        description += f", plus 1 for {flag_name(ACCOUNT_FOR_LOSS_FIELD)}"
    if layers_per_chunk and total % (stages * layers_per_chunk):
        raise ValueError(
            f"{flag_name(LAYERS_PER_CHUNK_FIELD)} {layers_per_chunk} times {stages} stages must "
            f"divide {description}"
        )
    chunks = stages * chunks_per_stage
    if total % chunks:
        raise ValueError(f"the pipeline's {chunks} chunks must divide {description}; {_REMEDY}")
    split = [total // chunks] * chunks
    if counts_embedding:
        split[0] -= 1
    if counts_loss:
        split[-1] -= 1
    return tuple(split)


def stages_with_given_ends(
    layers: int, *, stages: int, first: int | None, last: int | None
) -> list[int]:
    """Return each stage's layers, when the stages besides `first` and `last` share the rest."""
    head = [first] if first else []
    tail = [last] if last else []
    other_layers = layers - sum(head + tail)
    other_stages = stages - len(head + tail)
    middle = [other_layers // other_stages] * other_stages if other_stages > 0 else []
    layers_by_stage = head + middle + tail
    if len(layers_by_stage) != stages or sum(layers_by_stage) != layers or min(layers_by_stage) < 1:
        ends = {FIRST_STAGE_FIELD: first, LAST_STAGE_FIELD: last}
        given = [f"{flag_name(field)} {count}" for field, count in ends.items() if count]
        raise ValueError(
            f"with {' and '.join(given)}, the rest of the {stages} stages cannot share the "
            f"rest of the {layers} layers equally; {_REMEDY}"
        )
    return layers_by_stage


def interleaved_split(layers_by_stage: Sequence[int], chunks_per_stage: int) -> tuple[int, ...]:
    """Divide each stage's layers into equal chunks, which the stages then take in turn."""
    if any(count % chunks_per_stage for count in layers_by_stage):
        raise ValueError(
            f"{flag_name(CHUNKS_PER_STAGE_FIELD)} {chunks_per_stage} must divide each stage's "
            f"layers, which are {', '.join(map(str, layers_by_stage))}; {_REMEDY}"
        )
    return tuple(count // chunks_per_stage for count in layers_by_stage) * chunks_per_stage
