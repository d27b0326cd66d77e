"""A checkpoint as a folder that transformers loads."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from megasel.checkpoint.reader import Checkpoint, open_checkpoint
from megasel.config.data import TokenizerConfig
from megasel.config.export import DEFAULT_SHARD_BYTES, ExportConfig
from megasel.config.model import ModelConfig
from megasel.config.sizes import format_size
from megasel.data.tokenizers import Tokenizer, load_tokenizer
from megasel.data.tokenizers.null import NullTokenizer
from megasel.errors import UserError
from megasel.huggingface.architectures import choose_architecture
from megasel.huggingface.hub import CONFIG_FILE, GENERATION_FILE
from megasel.huggingface.names import Stored, stored_tensors
from megasel.huggingface.origin import is_own_tokenizer, original_dtype, restored_architecture
from megasel.huggingface.output import staged
from megasel.huggingface.shards import write_shards
from megasel.huggingface.tokenizer import export_tokenizer

# Room for a prompt and the 256 tokens that transformers' pipeline adds unless it finds a limit.
AMPLE_POSITIONS = 512


def export_checkpoint(config: ExportConfig, warn: Callable[[str], None]) -> str:
    """Returns a line that says what was written."""
    return write_model(open_checkpoint(config.load, warn), config, warn)


def write_model(
    checkpoint: Checkpoint,
    config: ExportConfig,
    warn: Callable[[str], None],
    staging: Callable[[Path], AbstractContextManager[Path]] = staged,
) -> str:
    """`staging` takes the output folder, and yields the folder to write into."""
    model, vocab_size, origin = checkpoint.model, checkpoint.vocab_size, checkpoint.origin
    chosen = _tokenizer(config, checkpoint, warn)
    keeps_tokens = origin is not None and is_own_tokenizer(origin, chosen)
    tokenizer = export_tokenizer(chosen, None if keeps_tokens else model.max_positions, warn)
    if origin:
        architecture = restored_architecture(origin, model, tokenizer.suits_qwen2)
    else:
        architecture = choose_architecture(model, tokenizer.suits_qwen2)
    family = architecture.family
    master = "float64" if checkpoint.dtype_name == "float64" else "float32"
    dtype_name = config.dtype or (original_dtype(origin) if origin else None) or master
    converter = _Converter(checkpoint, architecture.model, getattr(torch, dtype_name))
    tensors = stored_tensors(family.naming, architecture.model, vocab_size)
    if lost := set(checkpoint.weight_names).difference(stored.weight for stored in tensors):
        raise UserError(f"{family.class_name} has no place for {min(lost)}; it cannot be exported")

    ids = {} if keeps_tokens else tokenizer.special_ids
    settings = architecture.config(vocab_size, dtype_name)
    generation = tokenizer.special_ids | _length_limit(model)
    if origin:
        generation = origin["generation_config"]
    documents = {CONFIG_FILE: settings | ids}
    # Without this file, transformers takes an imported model's defaults from its config.json.
    documents |= {} if generation is None else {GENERATION_FILE: generation | ids}

    output, max_bytes = Path(config.output), config.max_shard_size
    with staging(output) as folder:
        size = write_shards(
            folder, tensors, converter.values_of, converter.dtype, max_bytes or DEFAULT_SHARD_BYTES
        )
        for name, data in tokenizer.files.items():
            (folder / name).write_bytes(data)
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, indent=2) + "\n")
    return (
        f"wrote {output}: {family.class_name} from iteration {checkpoint.iteration}, "
        f"{format_size(size)} of {dtype_name}, with{'' if tokenizer.files else 'out'} a tokenizer"
    )


def _length_limit(model: ModelConfig) -> dict[str, int]:
    """Only where generating would crash: transformers warns of a limit next to max_new_tokens."""
    runs_out = not model.rotary_size and model.max_positions < AMPLE_POSITIONS
    return {"max_length": model.max_positions} if runs_out else {}


def _tokenizer(
    config: ExportConfig, checkpoint: Checkpoint, warn: Callable[[str], None]
) -> Tokenizer | None:
    if config.no_tokenizer:
        return None
    tokenizer = chosen_tokenizer(config.tokenizer_model, checkpoint)
    if isinstance(tokenizer, NullTokenizer):
        warn("the run had only token ids; to export a tokenizer too, give --tokenizer-model")
        return None
    return tokenizer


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
