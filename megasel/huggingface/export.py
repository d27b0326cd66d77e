"""A checkpoint as a folder that transformers loads."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from megasel.checkpoint.reader import Checkpoint, open_checkpoint
from megasel.config.commands import DEFAULT_SHARD_BYTES, ExportConfig
from megasel.config.data import TokenizerConfig
from megasel.config.model import ModelConfig
from megasel.data.tokenizers import Tokenizer, load_tokenizer
from megasel.errors import UserError
from megasel.huggingface.architectures import Architecture
from megasel.huggingface.description import describe
from megasel.huggingface.names import Stored, stored_tensors
from megasel.huggingface.output import staged
from megasel.huggingface.shards import write_shards
from megasel.sizes import format_size


def export_checkpoint(config: ExportConfig, warn: Callable[[str], None]) -> str:
    """Returns a line that says what was written."""
    checkpoint, output = open_checkpoint(config.load, warn), Path(config.output)
    tokenizer = chosen_tokenizer(config.tokenizer_model, checkpoint)
    if not (tokenizer.files or config.no_tokenizer):
        warn("the run had only token ids; to export a tokenizer too, give --tokenizer-model")
    has_tokenizer = bool(tokenizer.files) and not config.no_tokenizer
    described = describe(checkpoint, tokenizer, has_tokenizer, config.dtype, warn)
    architecture, dtype_name = described.architecture, described.dtype_name
    with staged(output, [*checkpoint.files, *_tokenizer_files(config.tokenizer_model)]) as folder:
        size = write_weights(checkpoint, architecture, dtype_name, folder, config.max_shard_size)
        for name, data in described.files.items():
            (folder / name).write_bytes(data)
    return (
        f"wrote {output}: {architecture.family.class_name} from iteration {checkpoint.iteration}, "
        f"{format_size(size)} of {dtype_name}, with{'' if has_tokenizer else 'out'} a tokenizer"
    )


def write_weights(
    checkpoint: Checkpoint,
    architecture: Architecture,
    dtype_name: str,
    folder: Path,
    max_shard_bytes: int | None = None,
) -> int:
    """Returns their size in bytes."""
    family = architecture.family
    tensors = stored_tensors(family.naming, architecture.model, checkpoint.vocab_size)
    if lost := set(checkpoint.weight_names).difference(stored.weight for stored in tensors):
        raise UserError(f"{family.class_name} has no place for {min(lost)}; it cannot be exported")
    converter = _Converter(checkpoint, architecture.model, getattr(torch, dtype_name))
    max_bytes = max_shard_bytes or DEFAULT_SHARD_BYTES
    return write_shards(folder, tensors, converter.values_of, converter.dtype, max_bytes)


def _tokenizer_files(name: str | None) -> list[Path]:
    """Those behind --tokenizer-model. A name on the hub has none."""
    paths = [Path(name), *Path(name).glob("tokenizer*")] if name else []
    return [path for path in paths if path.is_file()]


def chosen_tokenizer(name: str | None, checkpoint: Checkpoint) -> Tokenizer:
    """That of --tokenizer-model, or else the checkpoint's."""
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=name)) or checkpoint.tokenizer()
    if name and tokenizer.least_vocab_size > checkpoint.vocab_size:
        raise UserError(
            f"--tokenizer-model {name} has {tokenizer.vocab_size} tokens, but "
            f"the model has {checkpoint.vocab_size}; give the tokenizer that wrote its data"
        )
    return tokenizer


class _Converter:
    """Holds one weight at a time, since up to three stored tensors in a row are cut from it."""

    def __init__(self, checkpoint: Checkpoint, target: ModelConfig, dtype: torch.dtype) -> None:
        self._checkpoint, self._target, self.dtype = checkpoint, target, dtype
        self._names = set(checkpoint.weight_names)
        self._held: dict[str, Tensor] = {}

    def values_of(self, stored: Stored) -> Tensor:
        if stored.weight not in self._names and stored.weight.endswith(".bias"):
            return torch.zeros(stored.shape, dtype=self.dtype)
        if stored.weight not in self._held:
            self._held.clear()
            self._held[stored.weight] = self._read(stored)
        exact = self._held[stored.weight][stored.rows.start : stored.rows.stop]
        values = exact.to(self.dtype)
        if self.dtype == torch.float16 and values.isinf().any():
            raise UserError(
                f"{stored.weight} reaches {exact.abs().max():g}, which float16 cannot hold; "
                "give --dtype bfloat16 or float32"
            )
        return values.T if stored.transposed else values

    def _read(self, stored: Stored) -> Tensor:
        source, target = self._checkpoint.model, self._target
        weight = self._checkpoint.read_weight(stored.weight)
        if stored.is_gain and source.apply_layernorm_1p != target.apply_layernorm_1p:
            return weight + (1 if source.apply_layernorm_1p else -1)
        if ".qkv." in stored.weight and source.query_groups != target.query_groups:
            # Each head gets its own copy of its group's keys and values.
            heads = weight.unflatten(0, (-1, source.head_size))
            queries, shared = heads.tensor_split([source.num_attention_heads])
            copies = shared.repeat_interleave(target.query_groups // source.query_groups, 0)
            return torch.cat([queries, copies]).flatten(0, 1)
        return weight
