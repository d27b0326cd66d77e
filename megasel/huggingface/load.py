"""Loading a Hugging Face model's weights. Each rank reads only its own slices of the files.

This is the second half of --init-from-hf. `pretrained` is the first half.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megasel.config.model import ModelConfig
from megasel.data.messages import first_few
from megasel.errors import UserError, raise_problems
from megasel.huggingface.fused_experts import as_on_the_hub
from megasel.huggingface.hub import (
    CONFIG_FILE,
    config_file,
    find_weight_files,
    model_file,
    read_object,
)
from megasel.huggingface.names import OUTPUT_TENSOR, Naming, StoredTensor, stored_tensors
from megasel.huggingface.pretrained import family_of
from megasel.huggingface.weight_files import DTYPE_NAMES, Block, FileTensor, tensors_in_files
from megasel.parallel.layout import Weight

_OUTPUT_PREFIX = OUTPUT_TENSOR.removesuffix("weight")
# Old versions of transformers saved these constant buffers, and newer ones skip them.
_BUFFER_SUFFIXES = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".cos_cached", ".sin_cached")
# A model that also reads images has these in its tensors' names. Only the text part is imported.
_TEXT_PART = "language_model."
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")


def load_pretrained(
    weights: Iterable[Weight],
    name: str,
    model: ModelConfig,
    vocab_size: int,
    warn: Callable[[str], None] = lambda _: None,
) -> None:
    """Fill this rank's `weights`, in any parallel layout, from the Hugging Face model `name`.

    `model` and `vocab_size` are those that `with_pretrained_shape` gave the run.
    """
    config = read_object(model_file(name, CONFIG_FILE) or config_file(name))
    family = family_of(config, name)
    expected = stored_tensors(family.naming, model, vocab_size)
    word_embeddings = expected[0]
    files = find_weight_files(name, config.get("transformers_weights"))
    found = _tensors_by_standard_name(files, family.naming, model.num_experts)
    tied_copy = _pop_tied_output(found, word_embeddings.name) if model.tied_embeddings else None
    used = _tensors_in_described_modules(found, family.naming, model)
    raise_problems(_mismatches(expected, used, name))
    unused = [tensor.name for key, tensor in found.items() if key not in used]
    if unused:
        warn(
            f"as transformers does, import leaves out {first_few(unused)}, for which {CONFIG_FILE} "
            "describes no module"
        )

    # Under --apply-layernorm-1p a norm stores its gain minus 1. If the files and the run differ in
    # that, each gain is shifted by 1 or -1.
    gain_shift = int(family.flags.get("apply_layernorm_1p", False)) - int(model.apply_layernorm_1p)
    parts_by_weight: dict[str, list[StoredTensor]] = {}
    for stored in expected:
        parts_by_weight.setdefault(stored.weight, []).append(stored)
    for weight in weights:
        if weight.name not in parts_by_weight:
            raise UserError(f"{name} has nothing for {weight.name}; drop the flag that adds it")
        local = weight.local.zero_()  # No piece covers the vocabulary's padding.
        pieces = list(weight.pieces(local))
        for stored in parts_by_weight[weight.name]:
            source = found[stored.name]
            for block, target in _needed_blocks(pieces, stored):
                values = source.read(block)
                if tied_copy and stored is word_embeddings:
                    _check_tied(source, tied_copy, block, name)
                target.copy_(values.T if stored.transposed else values)
                if stored.is_gain and gain_shift:
                    target += gain_shift


def _needed_blocks(
    pieces: Iterable[tuple[tuple[int, ...], Tensor]], stored: StoredTensor
) -> Iterator[tuple[Block, Tensor]]:
    """Yield each block of `stored` that this rank needs, with the memory that it goes to.

    `pieces` are this rank's parts of the weight, each with its offsets in the whole weight.
    """
    for offsets, piece in pieces:
        first_row = offsets[0]
        start = max(first_row, stored.rows.start)
        stop = min(first_row + len(piece), stored.rows.stop)
        if start >= stop:
            continue
        block = [slice(start - stored.rows.start, stop - stored.rows.start)]
        if len(offsets) == 2:
            first_column = offsets[1]
            block.append(slice(first_column, first_column + piece.shape[1]))
        if stored.transposed:
            block.reverse()
        yield tuple(block), piece[start - first_row : stop - first_row]


def _tensors_by_standard_name(
    files: Sequence[Path], naming: Naming, num_experts: int
) -> dict[str, FileTensor]:
    """Return the language model's tensors, as a whole causal LM on the hub has and names them."""
    tensors: dict[str, FileTensor] = {}
    for name, tensor in _named_tensors(files, naming, num_experts):
        if name in tensors:
            raise UserError(
                f"{tensors[name].file} and {tensor.file} hold {name} twice; copy or download the "
                "model again"
            )
        tensors[name] = tensor
    return tensors


def _named_tensors(
    files: Sequence[Path], naming: Naming, num_experts: int
) -> Iterator[tuple[str, FileTensor]]:
    """Yield each of the language model's tensors with its standard name."""
    for tensor in tensors_in_files(files):
        is_buffer = tensor.name.endswith(_BUFFER_SUFFIXES)
        is_for_images = tensor.name.removeprefix(naming.prefix).startswith(_IMAGE_PARTS)
        if is_buffer or is_for_images:
            continue
        name = tensor.name.replace(_TEXT_PART, "")
        if not name.startswith((_OUTPUT_PREFIX, naming.prefix)):
            name = naming.prefix + name
        if naming.experts:
            yield from as_on_the_hub(name, tensor, naming.experts, num_experts)
        else:
            yield name, tensor


def _pop_tied_output(tensors: dict[str, FileTensor], embeddings_name: str) -> FileTensor | None:
    """Remove the output layer of a tied model from `tensors`, and return it if it is a copy.

    The files may hold a tied pair under the name of either tensor, or under both.
    """
    output = tensors.pop(OUTPUT_TENSOR, None)
    if output and embeddings_name not in tensors:
        tensors[embeddings_name] = output
        return None
    return output


def _tensors_in_described_modules(
    tensors: dict[str, FileTensor], naming: Naming, model: ModelConfig
) -> dict[str, FileTensor]:
    """Return the tensors in the modules that config.json describes.

    Like transformers, an import leaves out the others, such as a reward head or further layers. A
    stray tensor within a module stays, and is an error, as the module would compute something else.
    """
    modules = [naming.word_embeddings, naming.final_norm]
    modules += [f"{naming.layers}.{index}" for index in range(model.num_layers)]
    if naming.position_embeddings:
        modules.append(naming.position_embeddings)
    prefixes = (_OUTPUT_PREFIX, *(f"{naming.prefix}{module}." for module in modules))
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def _mismatches(
    expected: list[StoredTensor], found: dict[str, FileTensor], name: str
) -> Iterator[str]:
    """Yield a message for tensors that are missing, unexpected, quantized or of the wrong shape."""
    remedy = f"check that {CONFIG_FILE} and the weights belong together"
    missing = []
    quantized = []
    misshapen = []
    for stored in expected:
        tensor = found.get(stored.name)
        if tensor is None:
            missing.append(stored.name)
        elif tensor.dtype not in DTYPE_NAMES.values():
            quantized.append(f"{tensor.name} as {tensor.dtype}")
        elif tensor.shape != stored.shape:
            misshapen.append(
                f"{tensor.name} as {list(tensor.shape)} instead of {list(stored.shape)}"
            )
    expected_names = {stored.name for stored in expected}
    unexpected = [tensor.name for key, tensor in found.items() if key not in expected_names]
    if missing:
        yield f"{name} lacks {first_few(missing)}; {remedy}"
    if unexpected:
        yield (
            f"{name} holds {first_few(unexpected)}, for which its {CONFIG_FILE} gives megasel no "
            "place; give a plain causal language model"
        )
    if quantized:
        yield f"{name} stores {first_few(quantized)}; give a model that is not quantized"
    elif misshapen:
        yield f"{name} stores {first_few(misshapen)}; {remedy}"


def _check_tied(embeddings: FileTensor, output: FileTensor, block: Block, name: str) -> None:
    """Refuse a tied output layer that differs from the word embeddings in this block."""
    has_same_shape = embeddings.shape == output.shape
    # torch.equal compares the values, whatever their types.
    if not (has_same_shape and torch.equal(embeddings.read(block), output.read(block))):
        raise UserError(
            f"{name} ties {output.name} to {embeddings.name}, but they differ; set "
            f"tie_word_embeddings to false in its {CONFIG_FILE}"
        )
