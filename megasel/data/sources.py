"""Working out what the data flags name, and opening it as indexed datasets.

Each data flag names a `Blend` of paths. Each path stands for one or more sources: the shards of a
folder are a source each, and all its raw text is a single one. Each source becomes one dataset.
"""

import json
import os
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from megasel.config.data import SPLIT_NAMES, DataConfig, TextDocuments, parse_blend
from megasel.config.flag import expand_path
from megasel.config.launch import detect_launch
from megasel.config.textfile import read_settings_text
from megasel.data.cache import Cache, identify_files
from megasel.data.chat.preprocess import CHAT_VERSION, write_conversations
from megasel.data.chat.reader import ConversationReader
from megasel.data.chat.template import ChatTemplate
from megasel.data.files.documents import TEXT_VERSION, DocumentReader
from megasel.data.files.earlier_rules import EarlierDocumentReader, EarlierListing
from megasel.data.files.listing import (
    Listing,
    find_text_files,
    is_folder_or_pattern,
    log_empty_files,
)
from megasel.data.files.repeats import file_identities, without_repeats
from megasel.data.files.streams import (
    STANDARD_INPUT,
    Input,
    Pipe,
    input_suffix,
    paths_of,
    pipes_among,
)
from megasel.data.indexed import PAIR_SUFFIXES, IndexedDataset, pair_paths
from megasel.data.messages import Log, first_few, log_nothing
from megasel.data.preprocess import write_datasets
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.sentencepiece import (
    TRAINING_VERSION,
    SentencePieceTokenizer,
    train_sentencepiece,
)
from megasel.errors import UserError, raise_problems

HELD_OUT_SPLIT_OF_FLAG = {"--valid-data-path": "valid", "--test-data-path": "test"}
PER_SPLIT_EXAMPLE = '{"train": "0.7 web 0.3 books", "valid": ["held_out"], "test": null}'
# A cache entry of tokenized text holds the dataset, a notice about what was left out, and the
# number of each file's first document.
TOKENS_PREFIX = "tokens"
NOTICE_FILE = "skipped.json"
FIRST_DOCUMENTS_FILE = "files.json"


@dataclass(frozen=True)
class TokenizedSource:
    """A pair of .bin and .idx files."""

    name: str
    prefix: Path
    # Whether a run that began before checkpoint format 3 trained on it. See earlier_runs.py.
    has_earlier_rules: bool = False

    @property
    def paths(self) -> list[Path]:
        return list(pair_paths(self.prefix))


@dataclass(frozen=True)
class TextSource:
    """Files of raw text that are tokenized into one dataset."""

    name: str
    files: tuple[Input, ...]
    json_key: str = "text"
    skip_bad_lines: bool = False
    text_documents: TextDocuments = "file"
    # Whether it was joined from several of a flag's paths.
    is_joined: bool = False
    # Whether a run that began before checkpoint format 3 trained on it. See earlier_runs.py.
    has_earlier_rules: bool = False
    # Whether the files hold conversations, as under --sft.
    is_chat: bool = False

    @property
    def paths(self) -> list[Path]:
        return paths_of(self.files)

    def reader(self, log: Log = log_nothing) -> DocumentReader:
        """Return a reader of the documents. Leaving out repeated files may take a pass over all."""
        if self.is_chat:
            return without_repeats(ConversationReader.of(self.files, self.skip_bad_lines), log)
        reader_class = EarlierDocumentReader if self.has_earlier_rules else DocumentReader
        reader = reader_class(self.files, [self.json_key], self.skip_bad_lines, self.text_documents)
        return reader if self.has_earlier_rules else without_repeats(reader, log)

    def cache_key(self) -> dict[str, object]:
        """Return all that decides the documents. Pipes must have been made `rereadable`."""
        keys_of_paths = iter(identify_files(_data_files(self)))
        file_keys = [
            [file.sha256] if isinstance(file, Pipe) else next(keys_of_paths) for file in self.files
        ]
        return {
            "files": file_keys,
            "suffixes": [input_suffix(file) for file in self.files],
            "json_key": self.json_key,
            "skip_bad_lines": self.skip_bad_lines,
            "text_documents": self.text_documents,
            "has_earlier_rules": self.has_earlier_rules,
            "text_version": TEXT_VERSION,
        }


Source = TokenizedSource | TextSource


class SourceGroup(NamedTuple):
    """What one path of a flag stands for: one source, or the shards of a folder or pattern."""

    path: str
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Blend:
    """What one data flag names. A path may come twice."""

    groups: tuple[SourceGroup, ...]
    # There is one weight for each group, if the flag gives any.
    weights: tuple[float, ...] | None = None

    @property
    def sources(self) -> list[Source]:
        return [source for group in self.groups for source in group.sources]


def sources_in(blends: dict[str, Blend]) -> list[Source]:
    """Return each source of the blends once, in order."""
    return list(dict.fromkeys(source for blend in blends.values() for source in blend.sources))


def pipes_in(sources: Sequence[Source]) -> list[Pipe]:
    """Return the pipes that the sources read, and refuse them in a job of several ranks."""
    texts = [source for source in sources if isinstance(source, TextSource)]
    pipes = pipes_among(file for text in texts for file in text.files)
    if not pipes:
        return []
    ranks = detect_launch(os.environ).world_size
    if ranks > 1:
        raise UserError(
            f"{ranks} ranks cannot all read {pipes[0]}; pipe the text into `megasel preprocess "
            "--input - --append-eod`, and train on what that writes"
        )
    return pipes


def join_texts(texts: Sequence[TextSource]) -> TextSource:
    """Return one source with the files of all `texts`."""
    return replace(
        texts[0],
        name=first_few([text.name for text in texts], 1),
        files=tuple(file for text in texts for file in text.files),
        has_earlier_rules=all(text.has_earlier_rules for text in texts),
    )


# From the flags to their words.


def blend_words(data: DataConfig) -> dict[str, tuple[str, ...]]:
    """Return the "words" of each data flag, which are its paths and weights as they were written.

    A file that --data-args-path or --per-split-data-args-path names gives the words of the flags
    that it replaces.
    """
    if data.data_args_path:
        text = read_settings_text(data.data_args_path, "--data-args-path")
        place = f"--data-args-path {data.data_args_path}"
        return {"--data-path": _checked_words(text.split(), place)}
    if data.per_split_data_args_path:
        return _read_per_split_words(data.per_split_data_args_path)
    return data.paths_by_flag


def _read_per_split_words(path: str) -> dict[str, tuple[str, ...]]:
    text = read_settings_text(path, "--per-split-data-args-path")
    place = f"--per-split-data-args-path {path}"
    remedy = f"write it like {PER_SPLIT_EXAMPLE}"
    try:
        # Weights stay as they were written, like those on the command line.
        by_split = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not valid JSON ({error}); {remedy}") from None
    if not isinstance(by_split, dict) or not by_split.get("train"):
        raise UserError(f'{place} has no "train" data; {remedy}')

    words_by_flag = {}
    for split, value in by_split.items():
        if split not in SPLIT_NAMES:
            raise UserError(f"{place} has the unknown split {split!r}; {remedy}")
        if value is None:
            continue
        words = value.split() if isinstance(value, str) else value
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise UserError(f'{place}: "{split}" is not a string or a list of them; {remedy}')
        if words or split == "train":
            words_by_flag[f"--{split}-data-path"] = _checked_words(words, f'{place}, "{split}"')
    return words_by_flag


def _checked_words(words: list[str], place: str) -> tuple[str, ...]:
    """Check and expand words from a file as the parser does those of a flag."""
    words = [word.strip() for word in words]
    if not words or not all(words):
        raise UserError(f"{place} lacks a path; write it as for --data-path: 0.7 web 0.3 books")
    try:
        parse_blend(words)
        return tuple(map(expand_path, words))
    except ValueError as error:
        raise UserError(f"{place}: {error}") from None


# From the words to sources.


def find_blends(data: DataConfig, log: Log, earlier_paths: Sequence[str] = ()) -> dict[str, Blend]:
    """Return what each data flag names, by flag. No text is read yet.

    The training paths `earlier_paths` are read by the rules from before checkpoint format 3.
    """
    words_by_flag = blend_words(data)
    blends: dict[str, Blend] = {}
    problems = []
    # Training comes last, since it leaves out the files that the other flags name.
    for flag in sorted(words_by_flag, key=lambda flag: flag not in HELD_OUT_SPLIT_OF_FLAG):
        paths, weights = parse_blend(words_by_flag[flag])
        split = HELD_OUT_SPLIT_OF_FLAG.get(flag, "train")
        groups = []
        for path in paths:
            has_earlier_rules = split == "train" and path in earlier_paths
            try:
                groups.append(_find_group(path, data, split, has_earlier_rules, log))
            except UserError as error:
                # The path may have come from a file, and the message names the flag that was given.
                given_flag = flag if flag in data.paths_by_flag else next(iter(data.paths_by_flag))
                problems.append(f"{given_flag}: {error}")
        if split == "train":
            groups = _without_held_out_files(groups, blends, weights is not None, log)

        are_separate_sets = data.multiple_validation_sets and flag == "--valid-data-path"
        if weights is None:
            groups = _without_indexes_of_named_bins(groups)
            if not are_separate_sets:
                groups = _join_if_all_text(_without_files_named_twice(groups, log))
        elif are_separate_sets:
            problems.append(
                "--multiple-validation-sets evaluates each path alone; drop their weights"
            )
        blend = Blend(tuple(groups), weights)
        if flag != "--data-path" and len(blend.sources) == 1:
            # As in Megatron, the weight of a single dataset counts only under --data-path.
            blend = replace(blend, weights=None)
        blends[flag] = blend
    raise_problems(problems)
    return {flag: blends[flag] for flag in words_by_flag}


def _find_group(
    name: str, data: DataConfig, split: str, has_earlier_rules: bool, log: Log
) -> SourceGroup:
    """Return what one path stands for."""

    def tokenized(source_name: str, prefix: Path) -> Source:
        return TokenizedSource(source_name, prefix, has_earlier_rules)

    def text(source_name: str, files: Sequence[Input]) -> Source:
        return TextSource(
            source_name,
            tuple(files),
            json_key=data.json_key,
            skip_bad_lines=data.skip_bad_lines,
            text_documents=data.text_documents or "file",
            has_earlier_rules=has_earlier_rules,
            is_chat=data.sft,
        )

    path = Path(name)
    if name == STANDARD_INPUT:
        pipe = Pipe(name)
        sources = [text(str(pipe), [pipe])]
    elif _has_either_file(path):
        # Megatron keeps its own cache in a folder named like the prefix, so the pair comes first.
        sources = [tokenized(name, path)]
    elif is_folder_or_pattern(name):
        listing = EarlierListing(name) if has_earlier_rules else Listing(name, split)
        sources = [tokenized(str(shard), shard) for shard in listing.shards(log)]
        if not sources:
            files = listing.text_files(log)
            log_empty_files(files, log)
            sources = [text(name, files)]
    elif path.suffix in PAIR_SUFFIXES:
        sources = [tokenized(name, path.with_suffix(""))]
    elif os.access(path, os.F_OK):
        sources = [text(name, find_text_files([name], log))]
    elif _has_either_file(f"{path}_text_document"):
        raise UserError(f"there is no {name}.bin; did you mean {name}_text_document?")
    else:
        raise UserError(f"there is no file or folder {name}, and no {name}.bin; check the path")
    return SourceGroup(name, tuple(sources))


def _has_either_file(prefix: str | Path) -> bool:
    return any(map(os.path.exists, pair_paths(prefix)))


def _without_indexes_of_named_bins(groups: list[SourceGroup]) -> list[SourceGroup]:
    """Drop X.idx if X.bin is named too. A shell expands X.* to both, and they are one dataset."""
    bins = [group.path for group in groups if group.path.endswith(".bin")]
    indexes = {path.removesuffix(".bin") + ".idx" for path in bins}
    return [group for group in groups if group.path not in indexes]


def _without_held_out_files(
    groups: list[SourceGroup], held_out: dict[str, Blend], has_weights: bool, log: Log
) -> list[SourceGroup]:
    """Return the training data without the files that the held-out flags name.

    The files stay if no training data would be left, or if a path with a weight would be left
    empty. `held_out.py` then deals with the documents that are in two splits.
    """
    for flag, blend in held_out.items():
        unwanted = _identities(_files_in(blend.groups), with_twins=True)
        remaining = []
        for group in groups:
            reduced = _without_files(group, unwanted, with_twins=True)
            if reduced.sources:
                remaining.append(reduced)
            elif has_weights:
                remaining.append(group)
        if not remaining:
            continue
        if removed := sorted(_files_in(groups) - _files_in(remaining)):
            log(f"left {first_few(removed)} out of the training data, since {flag} names that data")
        groups = remaining
    return groups


def _without_files_named_twice(groups: list[SourceGroup], log: Log) -> list[SourceGroup]:
    """Return the groups without the files that an earlier path has given.

    A prefix that is itself named twice stays, since Megatron then blends it with itself.
    """
    seen: set[Hashable] = set()
    seen_except_as_prefix: set[Hashable] = set()
    kept = []
    for group in groups:
        first = group.sources[0]
        is_prefix = isinstance(first, TokenizedSource) and first.name == group.path
        unwanted = seen_except_as_prefix if is_prefix else seen
        reduced = _without_files(group, unwanted, with_twins=False)
        files = _files_in([reduced])
        if repeated := sorted(_files_in([group]) - files):
            log(f"{first_few(repeated)} came twice, and is read once")
        identities = _identities(files, with_twins=False)
        seen |= identities
        if not is_prefix:
            seen_except_as_prefix |= identities
        if reduced.sources:
            kept.append(reduced)
    return kept


def _join_if_all_text(groups: list[SourceGroup]) -> list[SourceGroup]:
    """Join several paths of raw text, so that *.txt is one corpus however small each file is."""
    texts = [group.sources[0] for group in groups if isinstance(group.sources[0], TextSource)]
    if len(groups) < 2 or len(texts) < len(groups):
        return groups
    joined = replace(join_texts(texts), is_joined=True)
    return [SourceGroup(joined.name, (joined,))]


def _without_files(group: SourceGroup, unwanted: Set[Hashable], with_twins: bool) -> SourceGroup:
    """Return the group without the files that have one of the `unwanted` identities."""

    def is_wanted(file: Input) -> bool:
        return isinstance(file, Pipe) or unwanted.isdisjoint(file_identities(file, with_twins))

    kept: list[Source] = []
    for source in group.sources:
        if source.has_earlier_rules:
            kept.append(source)
        elif isinstance(source, TokenizedSource):
            if is_wanted(pair_paths(source.prefix).bin):
                kept.append(source)
        elif files := tuple(filter(is_wanted, source.files)):
            kept.append(replace(source, files=files))
    return SourceGroup(group.path, tuple(kept))


def _data_files(source: Source) -> list[Path]:
    """Return the files on disk that hold the source's text or tokens."""
    if isinstance(source, TokenizedSource):
        return [pair_paths(source.prefix).bin]
    return [file for file in source.files if isinstance(file, Path)]


def _files_in(groups: Iterable[SourceGroup]) -> set[Path]:
    return {path for group in groups for source in group.sources for path in _data_files(source)}


def _identities(paths: Iterable[Path], with_twins: bool) -> set[Hashable]:
    return {identity for path in paths for identity in file_identities(path, with_twins)}


# From sources to datasets.


def trained_tokenizer(text: TextSource, vocab_size: int, cache: Cache) -> Tokenizer:
    """Return a SentencePiece tokenizer for the text, and train it if the cache has none."""

    def build(folder: Path) -> None:
        cache.log(f"training a tokenizer of {vocab_size:,} pieces on {text.name}")
        train_sentencepiece(text.reader(), vocab_size).save(folder)

    key = {**text.cache_key(), "vocab_size": vocab_size}
    folder = cache.entry("tokenizer", TRAINING_VERSION, key, build, text.paths)
    return SentencePieceTokenizer.from_file(folder / SentencePieceTokenizer.MODEL_FILE)


def open_dataset(
    source: Source, tokenizer: Tokenizer, cache: Cache, template: ChatTemplate | None = None
) -> IndexedDataset:
    """Return the source's dataset. Raw text is tokenized into the cache if it is not there yet.

    Conversations need their `template`.
    """
    if isinstance(source, TokenizedSource):
        return IndexedDataset(source.prefix)

    def build(folder: Path) -> None:
        cache.log(f"tokenizing {source.name}")
        reader = source.reader(cache.log)
        prefix = folder / TOKENS_PREFIX
        if template:
            notices = write_conversations(reader, template, prefix, None, cache.log).notices
        else:
            write_datasets(
                reader, tokenizer, [prefix], append_eod=True, workers=None, log=cache.log
            )
            notices = [reader.bad_lines.summary()] if reader.bad_lines.skipped else []
        (folder / NOTICE_FILE).write_text(json.dumps("\n".join(notices)))
        (folder / FIRST_DOCUMENTS_FILE).write_text(json.dumps(reader.documents_before_file))

    key = {**source.cache_key(), "tokenizer": tokenizer.fingerprint()}
    if template:
        key["chat"] = [CHAT_VERSION, template.date]
    folder = cache.entry("tokens", TEXT_VERSION, key, build, source.paths)
    # The notice is kept with the tokens so that every run gives it, whichever process did the work.
    if notice := json.loads((folder / NOTICE_FILE).read_text()):
        cache.log(notice)
    return IndexedDataset(folder / TOKENS_PREFIX)


def file_starts(source: Source, dataset: IndexedDataset) -> list[int]:
    """Return the first sequence of each file of raw text in the source's dataset, if known."""
    if isinstance(source, TokenizedSource) or source.has_earlier_rules:
        return []
    first_documents = json.loads(dataset.idx_path.with_name(FIRST_DOCUMENTS_FILE).read_text())
    return dataset.document_boundaries[first_documents].tolist()


def has_exact_documents(source: Source, dataset: IndexedDataset, eod: int | None) -> bool:
    """Return whether documents end where the index says. Otherwise they end at each end token.

    Other programs may put several documents into one entry of the index. So their indexes are
    trusted only if the data has no end tokens.
    """
    if source.has_earlier_rules:
        return False
    is_marked = dataset.has_exact_documents_mark or dataset.keeps_documents_whole or dataset.is_chat
    if isinstance(source, TextSource) or is_marked:
        return True
    return eod is None or not dataset.seems_to_hold(eod)
