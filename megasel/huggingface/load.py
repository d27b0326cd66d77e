"""--init-from-hf, second half: each rank reads its own slices of the safetensors files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megasel.config.model import ModelConfig
from megasel.data.textfiles import first_few
from megasel.data.tokenizers.huggingface import require
from megasel.errors import UserError, raise_problems
from megasel.huggingface.hub import CONFIG_FILE, config_file, model_file, read_object, weight_files
from megasel.huggingface.names import OUTPUT, Stored, stored_tensors
from megasel.huggingface.pretrained import family_of
from megasel.parallel.layout import Weight

FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
# Old versions of transformers saved these constants, and newer ones skip them.
BUFFERS = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")
# In the names of a model that also reads images: the part that is imported, and the others.
TEXT_PART, IMAGE_PARTS = "language_model.", ("vision_tower.", "multi_modal_projector.")


@dataclass(frozen=True)
class Entry:
    """A tensor as a file's header describes it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, block: tuple[slice, ...]) -> Tensor:
        # Opened each time, so that the pages of earlier tensors do not stay mapped.
        with _opened(self.file) as file:
            return file.get_slice(self.name)[block]


def load_pretrained(
    weights: Iterable[Weight], name: str, model: ModelConfig, vocab_size: int
) -> None:
    """Fill `weights`, in any layout, from the model that `with_pretrained_shape` described."""
    family = family_of(read_object(model_file(name, CONFIG_FILE) or config_file(name)), name)
    tensors = stored_tensors(family.naming, model, vocab_size)
    entries = _read_headers(weight_files(name), family.naming.prefix)
    gain_shift = family.flags.get("apply_layernorm_1p", False) - model.apply_layernorm_1p
    # Either name may stand for a tied pair, and some files hold both.
    tied_output = entries.pop(OUTPUT, None) if model.tied_embeddings else None
    if tied_output and entries.setdefault(tensors[0].name, tied_output) is tied_output:
        tied_output = None
    raise_problems(_mismatches(tensors, entries, name))

    by_weight = {key: list(parts) for key, parts in groupby(tensors, lambda t: t.weight)}
    for weight in weights:
        if weight.name not in by_weight:
            raise UserError(f"{name} has nothing for {weight.name}; drop the flag that adds it")
        local = weight.local.zero_()  # No piece covers the vocabulary's padding.
        for stored in by_weight[weight.name]:
            entry = entries[stored.name]
            for block, target in _overlaps(weight.pieces(local), stored):
                values = entry.read(block)
                if tied_output and stored is tensors[0]:
                    _check_tied(entry, tied_output, block, name)
                target.copy_(values.T if stored.transposed else values)
                if stored.is_gain and gain_shift:
                    target += gain_shift


def _overlaps(
    pieces: Iterable[tuple[tuple[int, ...], Tensor]], stored: Stored
) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """Each block of the stored tensor that this rank needs, and the memory that it goes to."""
    rows = stored.rows
    for (top, *left), piece in pieces:
        begin, end = max(top, rows.start), min(top + len(piece), rows.stop)
        if begin < end:
            block: tuple[slice, ...] = (slice(begin - rows.start, end - rows.start),)
            block += tuple(slice(at, at + piece.shape[1]) for at in left)
            yield block[::-1] if stored.transposed else block, piece[begin - top : end - top]


def _read_headers(files: Sequence[Path], prefix: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in files:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118
                if name.endswith(BUFFERS) or name.removeprefix(prefix).startswith(IMAGE_PARTS):
                    continue
                tensor, own = file.get_slice(name), name.replace(TEXT_PART, "")
                full_name = own if own == OUTPUT else prefix + own.removeprefix(prefix)
                if full_name in entries:
                    raise UserError(
                        f"{entries[full_name].file} and {path} hold {full_name} twice; copy or "
                        "download the model again"
                    )
                shape = tuple(tensor.get_shape())
                entries[full_name] = Entry(path, name, shape, tensor.get_dtype())
    return entries


def _mismatches(tensors: list[Stored], entries: dict[str, Entry], name: str) -> Iterator[str]:
    shapes = {stored.name: stored.shape for stored in tensors}
    mixed_up = f"check that {CONFIG_FILE} and the weights belong together"
    if missing := [key for key in shapes if key not in entries]:
        yield f"{name} lacks {first_few(missing)}; {mixed_up}"
    if extra := [entry.name for key, entry in entries.items() if key not in shapes]:
        yield (
            f"{name} holds {first_few(extra)}, for which its {CONFIG_FILE} gives megasel no place; "
            "give a plain causal language model"
        )
    found = [(entries[key], shape) for key, shape in shapes.items() if key in entries]
    if packed := [f"{e.name} as {e.dtype}" for e, _ in found if e.dtype not in FLOAT_TYPES]:
        yield f"{name} stores {first_few(packed)}; give a model that is not quantized"
    elif wrong := [
        f"{entry.name} as {list(entry.shape)} instead of {list(shape)}"
        for entry, shape in found
        if entry.shape != shape
    ]:
        yield f"{name} stores {first_few(wrong)}; {mixed_up}"


def _check_tied(words: Entry, output: Entry, block: tuple[slice, ...], name: str) -> None:
    is_alike = (words.shape, words.dtype) == (output.shape, output.dtype)
    if not is_alike or not torch.equal(words.read(block), output.read(block)):
        raise UserError(
            f"{name} ties {output.name} to {words.name}, but they differ; set "
            f"tie_word_embeddings to false in its {CONFIG_FILE}"
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    library = require("safetensors", "--init-from-hf")
    try:
        with library.safe_open(path, framework="pt") as file:
            yield file
    except (library.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}); copy or download it again (in a "
            "git clone, run git lfs pull)"
        ) from None
