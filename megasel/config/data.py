"""Flags for the corpus and the tokenizer."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal, NamedTuple

from megasel.config.flag import flag
from megasel.sizes import parse_size

SPLIT_NAMES = ("train", "valid", "test")
DEFAULT_SPLIT = "969,30,1"
DEFAULT_CACHE_BYTES = 20 << 30
DEFAULT_TRAINED_VOCAB_SIZE = 2000
SKIP_BAD_LINES_HELP = "Skip and count lines of raw text that cannot be read, instead of stopping."
TEXT_DOCUMENTS_HELP = "Where a document of plain text ends: with its file, or at each blank line."
TextDocuments = Literal["file", "paragraph"]

LongConversations = Literal["refuse", "skip", "truncate"]
CHAT_TEMPLATE_HELP = "With --sft, a Jinja template that replaces the tokenizer's."
CHAT_DATE_HELP = "With --sft, the date for a template that writes one."
# These fields have an effect only with --sft, and those only without it.
CHAT_FIELDS = ("chat_template", "chat_template_date", "long_conversations")
TEXT_FIELDS = ("json_key", "text_documents", "eod_mask_loss", "allow_ambiguous_pad_tokens")

TokenizerKind = Literal["sentencepiece", "gpt2", "huggingface", "null"]
# The values of --tokenizer-type, and the kind of tokenizer that each stands for.
TOKENIZER_KINDS: dict[str, TokenizerKind] = {
    "SentencePieceTokenizer": "sentencepiece",
    "GPTSentencePieceTokenizer": "sentencepiece",
    "Llama2Tokenizer": "sentencepiece",
    "GPT2BPETokenizer": "gpt2",
    "HuggingFaceTokenizer": "huggingface",
    "Llama3Tokenizer": "huggingface",
    "SFTTokenizer": "huggingface",
    "NullTokenizer": "null",
}
# Other types from Megatron and its forks, whose files or added tokens differ. HuggingFaceTokenizer
# can replace each, and the value says what its --tokenizer-model must then be.
_UNSUPPORTED_TOKENIZERS = {
    "TikTokenizer": "the model's tokenizer.json",
    "MistralTokenizer": "the model's tokenizer.json",
    "TokenizerFromFile": "the value of --tokenizer-file",
    "PretrainedFromHF": "the value of --tokenizer-name-or-path",
    "HFTokenizer": "the same tokenizer",
    "BertWordPieceCase": "a folder that has the vocabulary",
    "BertWordPieceLowerCase": "a folder that has the vocabulary",
}
# These flags name a file that lists the data's paths.
_LIST_FILE_FLAGS = ("--data-args-path", "--per-split-data-args-path")


def _parse_tokenizer_type(word: str) -> str:
    if word in _UNSUPPORTED_TOKENIZERS:
        raise ValueError(
            f"is not supported; give HuggingFaceTokenizer, with {_UNSUPPORTED_TOKENIZERS[word]} "
            "as --tokenizer-model"
        )
    if word not in TOKENIZER_KINDS:
        raise ValueError(
            f"must be one of {', '.join(TOKENIZER_KINDS)}; HuggingFaceTokenizer takes whatever "
            "transformers can load, and tokenized data needs only --vocab-size"
        )
    return word


def parse_date(word: str) -> str:
    """Return a date in ISO form, or raise ValueError."""
    try:
        return date.fromisoformat(word).isoformat()
    except ValueError:
        raise ValueError("must be a date such as 2025-01-31") from None


def parse_shares(text: str) -> tuple[float, ...]:
    """Return the three shares in a `--split`, with 0 for those left out, or raise ValueError."""
    problem = "must be up to three shares, not all 0, such as 969,30,1"
    shares = []
    for word in re.split(r"\s*[,/]\s*|\s+", text.strip()):
        share = parse_number(word)
        if share is None or share < 0:
            raise ValueError(problem)
        shares.append(share)
    left_out = len(SPLIT_NAMES) - len(shares)
    if left_out < 0 or not 0 < sum(shares) < math.inf:
        raise ValueError(problem)
    return tuple(shares + [0.0] * left_out)


class WeightedPaths(NamedTuple):
    """The paths that a data flag gives, and their weights if it gives those too."""

    paths: tuple[str, ...]
    weights: tuple[float, ...] | None


def parse_blend(words: Sequence[str]) -> WeightedPaths:
    """Parse `PATH...` or `WEIGHT PATH...`, or raise ValueError."""
    numbers = [parse_number(word) for word in words]
    if all(number is None for number in numbers):
        return WeightedPaths(tuple(words), None)
    weights = tuple(number for number in numbers[::2] if number is not None)
    if len(words) % 2 or len(weights) != len(words) // 2:
        raise ValueError(
            "give a weight before every path or before none, such as 0.7 web 0.3 books "
            "(quote a pattern, and write a path that looks like a number as ./2024)"
        )
    if min(weights) <= 0 or sum(weights) == math.inf:
        raise ValueError("every weight must be above 0 and finite; leave out what you do not want")
    return WeightedPaths(tuple(words[1::2]), weights)


def parse_number(word: str) -> float | None:
    """Return `word` as a finite number, or None if it is not one."""
    try:
        number = float(word)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


@dataclass(frozen=True)
class DataConfig:
    """Data."""

    data_path: tuple[str, ...] = flag(
        (),
        "Prefixes of .bin/.idx pairs; text, JSON, CSV, TSV, Parquet or Arrow files; folders or "
        "patterns of either; or - for standard input. A weight before each path makes a blend. "
        "Default: documentation that ships with Python.",
        metavar="[WEIGHT] PATH",
    )
    split: str = flag(
        DEFAULT_SPLIT,
        "Shares of --data-path for training, validation and test.",
        metavar="N,N,N",
        joins_with_commas=True,
    )
    train_data_path: tuple[str, ...] = flag(
        (), "Training data, instead of --data-path and --split.", metavar="[WEIGHT] PATH"
    )
    valid_data_path: tuple[str, ...] = flag(
        (), "Validation data, with --train-data-path.", metavar="[WEIGHT] PATH"
    )
    test_data_path: tuple[str, ...] = flag(
        (), "Test data, with --train-data-path.", metavar="[WEIGHT] PATH"
    )
    multiple_validation_sets: bool = flag(
        False, "Report a validation loss for each path, instead of one for their blend."
    )
    full_validation: bool = flag(
        False, "Validate on every sample once, instead of on --eval-iters batches."
    )
    validation_set_names: tuple[str, ...] = flag(
        (), "Names for the validation sets. Default: the last part of each path.", metavar="LABEL"
    )
    data_args_path: str | None = flag(
        None, "A text file that holds the weights and paths of --data-path.", metavar="FILE"
    )
    per_split_data_args_path: str | None = flag(
        None,
        "A JSON file that holds the weights and paths of each split, under train, valid and test.",
        metavar="FILE",
    )
    data_cache_path: str | None = flag(
        None,
        "Folder for tokenized text and sample orders. Default: $XDG_CACHE_HOME/megasel or "
        "~/.cache/megasel.",
        metavar="DIR",
    )
    data_cache_size: int | None = flag(
        None,
        "When a run adds to the cache, it evicts the least recently used entries beyond this size. "
        f"It keeps any that a job may still need. Default: {DEFAULT_CACHE_BYTES >> 30}GiB.",
        metavar="SIZE",
        parse=parse_size,
    )
    mock_data: bool = flag(False, "Train on made-up tokens. Needs --vocab-size or a tokenizer.")
    json_key: str = flag("text", "The JSON field or table column with the text.", metavar="KEY")
    text_documents: TextDocuments | None = flag(  # noqa: RUF009 (a string)
        None, f"{TEXT_DOCUMENTS_HELP} Default: file, or what a resumed run had."
    )
    skip_bad_lines: bool = flag(False, SKIP_BAD_LINES_HELP)
    sft: bool = flag(
        False,
        "The data is conversations. Pack them whole, and take the loss on the assistant's turns.",
    )
    chat_template: str | None = flag(None, CHAT_TEMPLATE_HELP, metavar="FILE")
    chat_template_date: str | None = flag(
        None,
        f"{CHAT_DATE_HELP} Default: the day on which the run began.",
        metavar="YYYY-MM-DD",
        parse=parse_date,
    )
    long_conversations: LongConversations = flag(  # noqa: RUF009 (a string)
        "refuse", "With --sft, what to do with conversations that are longer than --seq-length."
    )

    @property
    def paths_by_flag(self) -> dict[str, tuple[str, ...]]:
        """The words of each flag that names data and was given, by the flag's name."""
        words_by_flag = {
            "--data-path": self.data_path,
            "--train-data-path": self.train_data_path,
            "--valid-data-path": self.valid_data_path,
            "--test-data-path": self.test_data_path,
        }
        if self.data_args_path:
            words_by_flag["--data-args-path"] = (self.data_args_path,)
        if self.per_split_data_args_path:
            words_by_flag["--per-split-data-args-path"] = (self.per_split_data_args_path,)
        return {name: words for name, words in words_by_flag.items() if words}

    def problems(self, trains: bool = True) -> Iterator[str]:
        """Yield the problems of these flags. A run that only evaluates needs no training data."""
        if self.full_validation and self.mock_data:
            yield "--mock-data has no end for --full-validation to reach; drop one of them"
        if self.sft and self.mock_data:
            yield "--mock-data has no conversations for --sft; drop one of them"
        try:
            parse_shares(self.split)
        except ValueError as error:
            yield f"--split {self.split}: {error}"
        given = self.paths_by_flag
        for name, words in given.items():
            if name not in _LIST_FILE_FLAGS:
                try:
                    parse_blend(words)
                except ValueError as error:
                    yield f"{name} {' '.join(words)}: {error}"
            yield from self._conflicts_of(name, trains)
        for name in ("--train-data-path", "--per-split-data-args-path"):
            if name in given and self.split != DEFAULT_SPLIT:
                yield f"{name} is used whole; drop --split, or give --data-path instead"

    def _conflicts_of(self, name: str, trains: bool) -> Iterator[str]:
        """Refuse the given flag `name` if it does not go with the other flags that name data."""
        list_file_flags = [each for each in _LIST_FILE_FLAGS if each in self.paths_by_flag]
        if self.mock_data:
            yield f"--mock-data reads no files; drop it or {name}"
        elif list_file_flags:
            if name != list_file_flags[0]:
                yield f"{list_file_flags[0]} names all of the data; drop it or {name}"
        elif name != "--data-path":
            if self.data_path:
                yield f"--data-path is divided by --split; drop it or {name}"
            elif trains and not self.train_data_path:
                yield f"{name} needs --train-data-path"


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokenizer."""

    tokenizer_type: str | None = flag(
        None,
        "The kind of tokenizer. Default: what the tokenizer's files imply. Without files, a "
        "SentencePiece model is trained on the text.",
        choices=tuple(TOKENIZER_KINDS),
        parse=_parse_tokenizer_type,
    )
    tokenizer_model: str | None = flag(
        None,
        "A SentencePiece model, or a tokenizer.json, its folder or a name on the hub.",
        metavar="PATH",
    )
    vocab_file: str | None = flag(None, "GPT2BPETokenizer's vocab.json.", metavar="FILE")
    merge_file: str | None = flag(None, "GPT2BPETokenizer's merges.txt.", metavar="FILE")
    vocab_size: int | None = flag(
        None,
        "Size of the vocabulary. NullTokenizer adds one token to end documents, unless "
        "--null-tokenizer-eod-id names one. Default: the tokenizer's own, or "
        f"{DEFAULT_TRAINED_VOCAB_SIZE} for one that is trained.",
        at_least=2,
        below=2**31 - 1,
    )
    null_tokenizer_eod_id: int | None = flag(
        None,
        "The id that ends a document, for data without a tokenizer. Default: the checkpoint's, or "
        "else the last id.",
        at_least=0,
    )
    tokenizer_hf_no_include_special_tokens: bool | None = flag(
        None, "Leave out what a Hugging Face tokenizer puts around a text, such as a start token."
    )

    @property
    def kind(self) -> TokenizerKind | None:
        """The kind of tokenizer that --tokenizer-type names, or None if it was not given."""
        return TOKENIZER_KINDS[self.tokenizer_type] if self.tokenizer_type else None

    @property
    def has_files(self) -> bool:
        """Whether the flags name a tokenizer's files."""
        return bool(self.tokenizer_model or self.vocab_file or self.merge_file)

    @property
    def adds_end_token(self) -> bool:
        """Whether the vocabulary has one token more than --vocab-size says."""
        return self.kind == "null" and self.null_tokenizer_eod_id is None

    def problems(self) -> Iterator[str]:
        yield from self._end_token_problems()
        type_flag = f"--tokenizer-type {self.tokenizer_type}"
        has_bpe_file = bool(self.vocab_file or self.merge_file)
        if has_bpe_file and self.kind not in (None, "gpt2"):
            yield f"{type_flag} reads no --vocab-file or --merge-file; drop them"
        elif has_bpe_file or self.kind == "gpt2":
            if not (self.vocab_file and self.merge_file):
                yield "GPT2BPETokenizer needs both --vocab-file and --merge-file"
            if self.tokenizer_model:
                yield "GPT2BPETokenizer reads --vocab-file and --merge-file; drop --tokenizer-model"
        if self.kind == "null":
            if self.vocab_size is None:
                yield f"{type_flag} needs --vocab-size N"
            if self.tokenizer_model:
                yield f"{type_flag} reads no file; drop --tokenizer-model"
        # A SentencePiece model can be trained on the text instead, but it would not be Llama 2's.
        needs_model = self.kind == "huggingface" or self.tokenizer_type == "Llama2Tokenizer"
        if needs_model and not self.has_files:
            yield f"{type_flag} needs --tokenizer-model"

    def _end_token_problems(self) -> Iterator[str]:
        eod_id = self.null_tokenizer_eod_id
        if eod_id is None:
            return
        if self.has_files or self.kind not in (None, "null"):
            yield (
                "--null-tokenizer-eod-id needs --tokenizer-type NullTokenizer; another tokenizer's "
                "files name its end token"
            )
        elif self.vocab_size is None or eod_id >= self.vocab_size:
            yield f"--null-tokenizer-eod-id {eod_id} needs a --vocab-size above it"


def data_problems(
    data: DataConfig, tokenizer: TokenizerConfig, trains: bool = True
) -> Iterator[str]:
    """Yield the problems of the data's and the tokenizer's flags, alone and together."""
    yield from data.problems(trains)
    yield from tokenizer.problems()
    if data.mock_data and not tokenizer.has_files:
        if tokenizer.kind == "sentencepiece":
            yield "--mock-data has no text to train a tokenizer on; give --tokenizer-model"
        elif tokenizer.kind is None and tokenizer.vocab_size is None:
            yield "--mock-data needs --vocab-size N"
