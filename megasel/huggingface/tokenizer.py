"""A run's tokenizer as files from which transformers gives the same ids."""

import codecs
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import SETTINGS_FILE, HuggingFaceTokenizer
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import UserError

# This class runs tokenizer.json as it is. A model's own class would rebuild it by its own rules.
PLAIN_CLASS = "PreTrainedTokenizerFast"
ROLES = ("bos", "eos", "pad")
PLAIN_TEXT = "The quick brown fox, it's said, jumped 12,345 times."
AWKWARD_TEXTS = (
    "  def f(x):\n\treturn  x \r\n\n",
    "naïve Ω 日本語 🙂 <s> </s> <unk> <0x41>",
    *(f"a{sign * length}b" for sign in " *" for length in range(2, 40)),
)


@dataclass(frozen=True)
class ExportedTokenizer:
    files: dict[str, bytes]
    # All keys are written, even as null, since each architecture has its own defaults for them.
    special_ids: dict[str, int | None]
    suits_qwen2: bool


def export_tokenizer(
    tokenizer: Tokenizer | None, max_length: int | None, warn: Callable[[str], None]
) -> ExportedTokenizer:
    """Without `max_length`, the tokenizer keeps its own."""
    if tokenizer is None:
        return ExportedTokenizer({}, {f"{role}_token_id": None for role in ROLES}, True)
    files = tokenizer.files
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer = _converted(tokenizer, warn)
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    files = {k: data.removeprefix(codecs.BOM_UTF8) for k, data in (files | tokenizer.files).items()}
    is_qwen2 = str(tokenizer.settings.get("tokenizer_class")).startswith("Qwen2Tokenizer")
    settings: dict[str, Any] = {
        "clean_up_tokenization_spaces": False,
        # Only checkpoints of format 1 have this file.
        **json.loads(files.get("special_tokens_map.json", "{}")),
        **tokenizer.settings,
        "tokenizer_class": "Qwen2Tokenizer" if is_qwen2 else PLAIN_CLASS,
        # GPT-2 would add embeddings for token_type_ids.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    settings |= {"model_max_length": max_length} if max_length else {}
    settings.pop("auto_map", None)
    vocabulary, ids = tokenizer.vocabulary(), {}
    end = next((name for name, token in vocabulary.items() if token == tokenizer.eod), None)
    for role in ROLES:
        name = settings.get(f"{role}_token")
        name = name.get("content") if isinstance(name, dict) else name
        # In training, the end token is also what every document comes after.
        if name not in vocabulary and (role == "eos" or (role == "bos" and max_length)):
            name = settings[f"{role}_token"] = end
        ids[f"{role}_token_id"] = vocabulary.get(name or "")
    files[SETTINGS_FILE] = json.dumps(settings, indent=2).encode()
    return ExportedTokenizer(files, ids, is_qwen2)


def _converted(source: SentencePieceTokenizer, warn: Callable[[str], None]) -> Tokenizer:
    remedy = "give --tokenizer-model a tokenizer.json, or export with --no-tokenizer"
    # To SentencePiece, "</s>" in a text is four characters and not the end token.
    settings = {"tokenizer_class": PLAIN_CLASS, "split_special_tokens": True}
    with tempfile.TemporaryDirectory() as folder:
        source.save(Path(folder))
        Path(folder, SETTINGS_FILE).write_text(json.dumps(settings | source.special_tokens()))
        converted = HuggingFaceTokenizer.from_name(folder)
    # Between two user-defined symbols, transformers looks a text up whole.
    symbols = [name for name in source.vocabulary() if name[0] + name[-1] == "<>"][:300]
    texts = (PLAIN_TEXT, *AWKWARD_TEXTS, *(f"{name}</s>{name}" for name in symbols))
    differing = [text for text in texts if converted.encode(text) != source.encode(text)]
    if PLAIN_TEXT in differing or converted.vocabulary() != source.vocabulary():
        raise UserError(f"transformers gives other ids than this SentencePiece model; {remedy}")
    if differing:
        warn(
            "transformers gives other ids than the SentencePiece model for some unusual text, "
            f"such as {differing[0][:60]!r}; the folder has the original {source.MODEL_FILE} too"
        )
    return converted
