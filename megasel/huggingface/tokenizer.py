"""A run's tokenizer as files from which transformers gives the same ids."""

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import SETTINGS_FILE, HuggingFaceTokenizer
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.huggingface.sentencepiece import convert_sentencepiece

# This class runs tokenizer.json as it is. A model's own class would rebuild it by its own rules.
PLAIN_CLASS = "PreTrainedTokenizerFast"
ROLES = ("bos", "eos", "pad")


@dataclass(frozen=True)
class ExportedTokenizer:
    files: dict[str, bytes]
    # All keys are written, even as null, since each architecture has its own defaults for them.
    special_ids: dict[str, int | None]
    suits_qwen2: bool


def export_tokenizer(
    tokenizer: Tokenizer | None, max_length: int, warn: Callable[[str], None]
) -> ExportedTokenizer:
    if tokenizer is None:
        return ExportedTokenizer({}, {f"{role}_token_id": None for role in ROLES}, True)
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer = convert_sentencepiece(tokenizer, warn)
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    settings: dict[str, Any] = {
        "clean_up_tokenization_spaces": False,
        **tokenizer.settings,
        "tokenizer_class": PLAIN_CLASS,
        "model_max_length": max_length,
        # GPT-2 would add embeddings for token_type_ids.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    settings.pop("auto_map", None)
    for role in ("bos_token", "eos_token"):
        # In training, the end token is also what every document comes after.
        if tokenizer.eod is not None and tokenizer.declared_token(role) is None:
            settings[role] = tokenizer.token_name(tokenizer.eod)
    ids = {f"{role}_token_id": tokenizer.declared_token(f"{role}_token") for role in ROLES}
    for key in ("bos_token_id", "eos_token_id"):
        ids[key] = tokenizer.eod if ids[key] is None else ids[key]
    is_qwen2 = str(tokenizer.settings.get("tokenizer_class")).startswith("Qwen2Tokenizer")
    if is_qwen2:
        settings["tokenizer_class"] = "Qwen2Tokenizer"
    files = {name: data.removeprefix(codecs.BOM_UTF8) for name, data in tokenizer.files.items()}
    files[SETTINGS_FILE] = json.dumps(settings, indent=2).encode()
    return ExportedTokenizer(files, ids, is_qwen2)
