"""Exporting a run's tokenizer as files from which transformers 4 and 5 give the same ids.

Here, `settings` is the content of tokenizer_config.json, and `document` that of tokenizer.json.
"""

import codecs
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import (
    GPT2_FILES,
    MAIN_FILE,
    SETTINGS_FILE,
    HuggingFaceTokenizer,
    import_hf_package,
    token_text,
    tokenizer_class,
)
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import UserError
from megasel.huggingface.hub import JsonObject, without_loader_keys

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")
# This class runs tokenizer.json as it is. A model's own class would rebuild it by its own rules.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
# In transformers 4, a program that names one of these classes reads vocab.json and merges.txt.
_GPT2_FILE_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")
# tokenizer.json overrules the first three. The others only say how the tokenizer was once loaded.
_OUTDATED_KEYS = ("add_bos_token", "add_eos_token", "added_tokens_decoder", "backend", "is_local")


@dataclass(frozen=True)
class ExportedTokenizer:
    """The files of an exported tokenizer."""

    files: dict[str, bytes]
    # Whether it is Qwen2's tokenizer, the only kind that transformers loads for a qwen2 model.
    suits_qwen2: bool


def special_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    """Return `bos_token_id`, `eos_token_id` and `pad_token_id` for a config.json.

    A missing token is given as None, since each architecture would take a default of its own.
    """
    texts = _special_token_texts(tokenizer)
    vocabulary = tokenizer.vocabulary()
    return {f"{key}_id": vocabulary.get(texts.get(key, "")) for key in _SPECIAL_TOKENS}


def export_tokenizer(
    tokenizer: Tokenizer,
    max_length: int | None,
    warn: Callable[[str], None],
    is_imported: bool = False,
) -> ExportedTokenizer:
    """Return the files for `tokenizer`. Without `max_length`, it keeps its `model_max_length`.

    `is_imported` says that it came with an imported model, whose start token then stays as it is.
    """
    files = {}
    if isinstance(tokenizer, SentencePieceTokenizer):
        files = dict(tokenizer.files)
        tokenizer = _convert_sentencepiece(tokenizer, warn)
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    saved = _saved_settings(tokenizer)
    document = _exported_document(tokenizer)
    saved_class = str(saved.get("tokenizer_class"))
    is_qwen2 = saved_class.startswith("Qwen2Tokenizer")
    settings = {
        "clean_up_tokenization_spaces": False,
        **_class_defaults(saved.get("tokenizer_class")),
        **_in_transformers_4_spelling(without_loader_keys(saved), document),
        # Without "Fast", use_fast=False would have transformers 4 look for files that are not here.
        "tokenizer_class": "Qwen2TokenizerFast" if is_qwen2 else _GENERIC_CLASS,
        # The default also has token_type_ids, for which GPT-2 would add embeddings.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if max_length:
        settings["model_max_length"] = max_length
    texts = _special_token_texts(tokenizer)
    keys_to_update = ["eos_token"] if is_imported else ["eos_token", "bos_token"]
    for key in keys_to_update:
        if token_text(settings.get(key)) != texts.get(key):
            settings[key] = texts.get(key)
    files[MAIN_FILE] = json.dumps(document, ensure_ascii=False).encode()
    files[SETTINGS_FILE] = json.dumps(settings, indent=2).encode()
    # The classes that read GPT-2's files would not put the run's tokens around a text.
    if saved_class.startswith(_GPT2_FILE_CLASSES) and not (tokenizer.prefix or tokenizer.suffix):
        files |= _gpt2_files(document)
    return ExportedTokenizer(files, suits_qwen2=is_qwen2)


def _saved_settings(tokenizer: HuggingFaceTokenizer) -> JsonObject:
    # Only checkpoints of format 1 have a special_tokens_map.json.
    return json.loads(tokenizer.files.get("special_tokens_map.json", "{}")) | tokenizer.settings


def _special_token_texts(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the text of each special token that the tokenizer has, by keys such as `eos_token`."""
    settings: JsonObject = {}
    if isinstance(tokenizer, SentencePieceTokenizer):
        settings = tokenizer.special_tokens()
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        settings = _saved_settings(tokenizer)
    vocabulary = tokenizer.vocabulary()
    texts = {}
    for key in _SPECIAL_TOKENS:
        text = token_text(settings.get(key))
        if text in vocabulary:
            texts[key] = text
    end_text = next((text for text, token in vocabulary.items() if token == tokenizer.eod), None)
    if end_text is not None:
        texts["eos_token"] = end_text
        # In training every document follows an end token, so that also serves as a start token.
        texts.setdefault("bos_token", end_text)
    return texts


def _class_defaults(class_name: object) -> dict[str, str]:
    """Return what the tokenizer had from its own class, such as Llama's padding on the left."""
    if not class_name:
        return {}
    try:
        saved_class = tokenizer_class(class_name)
    except ValueError:
        return {}
    keys = ("padding_side", "truncation_side")
    return {key: "left" for key in keys if getattr(saved_class, key, None) == "left"}


def _exported_document(tokenizer: HuggingFaceTokenizer) -> JsonObject:
    """Return the tokenizer's tokenizer.json, set to treat a text as the run did."""
    document = json.loads(tokenizer.files[MAIN_FILE].removeprefix(codecs.BOM_UTF8))
    document |= {"truncation": None, "padding": None}
    if tokenizer.file_adds_tokens and not (tokenizer.prefix or tokenizer.suffix):
        document["post_processor"] = None
    merges = document["model"].get("merges") or []
    # Before version 0.20, the tokenizers library read a merge only as "a b". That spelling cannot
    # hold a token that has a space.
    if merges and all(isinstance(pair, list) and " " not in "".join(pair) for pair in merges):
        document["model"]["merges"] = [" ".join(pair) for pair in merges]
    return document


def _gpt2_files(document: JsonObject) -> dict[str, bytes]:
    """Return vocab.json and merges.txt, or nothing if those cannot describe this tokenizer."""
    model = document["model"]
    if model.get("type") != "BPE" or not all(isinstance(pair, str) for pair in model["merges"]):
        return {}
    vocab_file, merges_file = GPT2_FILES
    merge_lines = ["#version: 0.2", *model["merges"]]
    return {
        vocab_file: json.dumps(model["vocab"], ensure_ascii=False).encode(),
        merges_file: "".join(f"{line}\n" for line in merge_lines).encode(),
    }


def _in_transformers_4_spelling(saved: JsonObject, document: JsonObject) -> JsonObject:
    """Respell the `saved` settings. transformers 5 reads those of 4, but not the reverse."""
    settings = {key: value for key, value in saved.items() if key not in _OUTDATED_KEYS}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    model_specific = settings.pop("model_specific_special_tokens", None)
    if model_specific:
        settings["extra_special_tokens"] = model_specific
    # transformers 4 overwrites the pre-tokenizer's setting with this one, so they must agree.
    pre_tokenizer = document.get("pre_tokenizer") or {}
    if "add_prefix_space" in pre_tokenizer:
        settings["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    return settings


# Converting a SentencePiece model to a tokenizer.json. A control symbol is a piece such as </s>,
# which SentencePiece never finds in a text.

# The conversion is checked on these texts, and on up to `_MAX_TESTED_SYMBOLS` pieces like <...>.
_TEST_TEXTS = (
    "The quick brown fox, it's said, jumped 12,345 times.",
    "  def f(x):\n\treturn  x \r\n\n",
    "naïve Ω 日本語 🙂 <s> </s> <unk> <0x41>",
    *(f"a{character * length}b" for character in " *" for length in range(2, 40)),
)
_MAX_TESTED_SYMBOLS = 300
# A piece with this score is never chosen, as it is far below the sum of its characters' scores.
_LOWEST_SCORE = -1e4


def _convert_sentencepiece(
    source: SentencePieceTokenizer, warn: Callable[[str], None]
) -> HuggingFaceTokenizer:
    """Return a tokenizer that gives the same ids as `source`, or refuse if it gives others."""
    # To SentencePiece, "</s>" in a text is four characters and not the end token.
    settings = {"tokenizer_class": _GENERIC_CLASS, "split_special_tokens": True}
    with tempfile.TemporaryDirectory() as folder:
        source.save(Path(folder))
        Path(folder, SETTINGS_FILE).write_text(json.dumps(settings | source.special_tokens()))
        draft = HuggingFaceTokenizer.from_name(folder)
    document = json.loads(draft.files[MAIN_FILE])
    _correct_conversion(document, source)
    files = draft.files | {MAIN_FILE: json.dumps(document).encode()}
    converted = HuggingFaceTokenizer(files, draft.eod, draft.prefix, draft.suffix)
    _check_conversion(converted, source, warn)
    return converted


def _check_conversion(
    converted: HuggingFaceTokenizer, source: SentencePieceTokenizer, warn: Callable[[str], None]
) -> None:
    """Refuse a conversion that gives other pieces, and warn of one that only reorders them."""
    remedy = "give --tokenizer-model a tokenizer.json, or export with --no-tokenizer"
    symbols = [piece for piece in source.vocabulary() if piece[0] == "<" and piece[-1] == ">"]
    symbol_texts = [f"{symbol}</s>{symbol}" for symbol in symbols[:_MAX_TESTED_SYMBOLS]]
    reordered = []
    for text in (*_TEST_TEXTS, *symbol_texts):
        converted_ids = converted.encode(text)
        source_ids = source.encode(text)
        if sorted(converted_ids) != sorted(source_ids):
            raise UserError(
                "transformers gives other ids than this SentencePiece model, as for "
                f"{text[:60]!r}; {remedy}"
            )
        if converted_ids != source_ids:
            reordered.append(text)
    if converted.vocabulary() != source.vocabulary():
        raise UserError(f"transformers gives this SentencePiece model other pieces; {remedy}")
    if reordered:
        warn(
            f"where two orders of the same pieces are equally likely, as in {reordered[0][:60]!r}, "
            "transformers may take another one than the SentencePiece model"
        )


def _correct_conversion(document: JsonObject, source: SentencePieceTokenizer) -> None:
    """Edit the tokenizer.json that transformers converted, so that it behaves as `source` does.

    transformers' conversion breaks ties in another way, and finds control symbols in a text. To
    prevent the latter, a pre-tokenizer splits the text inside such a symbol.
    """
    scores = source.scores()
    control_symbols = [piece for piece in source.vocabulary() if piece not in scores]
    split_patterns = []
    if document["model"]["type"] == "BPE":
        split_patterns = _correct_bpe(document, scores, control_symbols)
    elif document["model"]["type"] == "Unigram":
        split_patterns = _correct_unigram(document, scores, control_symbols)
    if not split_patterns:
        return
    splitter = {
        "type": "Split",
        "behavior": "MergedWithPrevious",
        "invert": False,
        "pattern": {"Regex": "|".join(split_patterns)},
    }
    steps = [step for step in (document["pre_tokenizer"], splitter) if step]
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def _correct_bpe(
    document: JsonObject, scores: dict[str, float], control_symbols: list[str]
) -> list[str]:
    """Put the merges in SentencePiece's order, and return the patterns at which to split a text."""
    model = document["model"]

    def priority(pair: list[str]) -> tuple[float, int]:
        # Among equal scores SentencePiece merges the leftmost pair, so a run of one character
        # grows from its left end. Preferring a longer left part does the same.
        left, right = pair
        return -scores.get(left + right, 0), -len(left)

    model["merges"].sort(key=priority)
    if not model["ignore_merges"]:
        return []
    # With `ignore_merges`, the text between two user-defined symbols is first looked up whole. If
    # it spells a control symbol, it is split after the first token that merging would give.
    with_merges = document | {"model": model | {"ignore_merges": False}}
    bpe = import_hf_package("tokenizers").Tokenizer.from_str(json.dumps(with_merges)).model
    patterns = []
    for symbol in control_symbols:
        _, first_token_end = bpe.tokenize(symbol)[0].offsets
        patterns.append(r"\A" + _split_pattern(symbol, first_token_end, followed_by=r"\z"))
    return patterns


def _correct_unigram(
    document: JsonObject, scores: dict[str, float], control_symbols: list[str]
) -> list[str]:
    """Give control symbols the lowest score, and return the patterns at which to split a text."""
    model = document["model"]
    model["vocab"] = [
        [piece, score if piece in scores else _LOWEST_SCORE] for piece, score in model["vocab"]
    ]
    # An unknown character scores lower still, so a symbol that has one would be chosen after all.
    # No piece reaches across an unknown character, so splitting next to one changes nothing else.
    patterns = []
    for symbol in control_symbols:
        is_known = [character in scores for character in symbol]
        if any(is_known) and not all(is_known):
            first_change = is_known.index(not is_known[0])
            patterns.append(_split_pattern(symbol, first_change))
    return patterns


def _split_pattern(symbol: str, position: int, followed_by: str = "") -> str:
    """Return a regex that matches `symbol` up to `position`, if the rest of it comes next."""
    return f"{re.escape(symbol[:position])}(?={re.escape(symbol[position:])}{followed_by})"
