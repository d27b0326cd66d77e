"""Working out what the data flags point at, and tokenizing raw text into the cache."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megasel.config.data import DataConfig, TextDocuments, parse_blend
from megasel.data.cache import Cache, Log, identify_files
from megasel.data.documents import TEXT_VERSION, DocumentReader
from megasel.data.indexed import IndexedDataset, pair_paths
from megasel.data.preprocess import write_datasets
from megasel.data.textfiles import find_text_files, first_few, format_suffix
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.data.tokenizers.training import TRAINING_VERSION, train_sentencepiece
from megasel.errors import UserError, raise_problems


@dataclass(frozen=True)
class TokenizedSource:
    name: str
    prefix: Path


@dataclass(frozen=True)
class TextSource:
    name: str
    files: tuple[Path, ...]
    json_key: str = "text"
    skip_bad_lines: bool = False
    text_documents: TextDocuments = "file"

    def reader(self) -> DocumentReader:
        return DocumentReader(self.files, [self.json_key], self.skip_bad_lines, self.text_documents)

    def cache_key(self) -> dict[str, object]:
        return {
            "files": identify_files(self.files),
            "suffixes": [format_suffix(path) for path in self.files],
            "json_key": self.json_key,
            "skip_bad_lines": self.skip_bad_lines,
            "text_documents": self.text_documents,
            "text_version": TEXT_VERSION,
        }


Source = TokenizedSource | TextSource


@dataclass(frozen=True)
class Blend:
    sources: tuple[Source, ...]
    weights: tuple[float, ...] | None = None


def find_blends(data: DataConfig, log: Log) -> dict[str, Blend]:
    """What each path flag names."""
    blends, problems = {}, []
    for flag, words in data.paths_by_flag.items():
        names, weights = parse_blend(words)
        sources = []
        for name in names:
            try:
                sources.append(_find_source(name, data, log))
            except UserError as error:
                problems.append(f"{flag}: {error}")
        if weights is None:
            sources = [source for source in sources if not _repeats_a_bin(source, names)]
        texts = [source for source in sources if isinstance(source, TextSource)]
        if weights is None and len(texts) == len(sources) > 1:
            # What a shell makes of *.txt is one corpus, however small each file is.
            sources = [join_texts(texts)]
        if flag != "--data-path" and len(sources) == 1:
            weights = None  # Megatron keeps a lone weight for --data-path only.
        blends[flag] = Blend(tuple(sources), weights)
    raise_problems(problems)
    return blends


def sources_in(blends: dict[str, Blend]) -> list[Source]:
    return list(dict.fromkeys(source for blend in blends.values() for source in blend.sources))


def _repeats_a_bin(source: Source, names: Sequence[str]) -> bool:
    """What a shell makes of PREFIX.* is one dataset."""
    return source.name.endswith(".idx") and source.name.removesuffix("idx") + "bin" in names


def join_texts(texts: list[TextSource]) -> TextSource:
    files = tuple(file for text in texts for file in text.files)
    return replace(texts[0], name=first_few([text.name for text in texts], 1), files=files)


def _find_source(name: str, data: DataConfig, log: Log) -> Source:
    path = Path(name)
    # Megatron keeps its own cache in a folder named like the prefix, so the pair comes first.
    if any(map(os.path.exists, pair_paths(path))):
        return TokenizedSource(name, path)
    if path.suffix in (".bin", ".idx"):
        return TokenizedSource(name, path.with_suffix(""))
    if os.access(path, os.F_OK):
        files = tuple(find_text_files([name], log))
        if index := min(path.glob("*.idx"), default=None):
            raise UserError(
                f"{name} holds both text and tokenized data; give the text files, or a prefix "
                f"such as {index.with_suffix('')}"
            )
        return TextSource(
            name, files, data.json_key, data.skip_bad_lines, data.text_documents or "file"
        )
    if any(map(os.path.exists, pair_paths(f"{path}_text_document"))):
        raise UserError(f"there is no {name}.bin; did you mean {name}_text_document?")
    raise UserError(f"there is no file or folder {name}, and no {name}.bin; check the path")


def trained_tokenizer(text: TextSource, vocab_size: int, cache: Cache) -> Tokenizer:
    def build(folder: Path) -> None:
        cache.log(f"training a tokenizer of {vocab_size:,} pieces on {text.name}")
        train_sentencepiece(text.reader(), vocab_size).save(folder)

    key = {**text.cache_key(), "vocab_size": vocab_size}
    folder = cache.entry("tokenizer", TRAINING_VERSION, key, build)
    return SentencePieceTokenizer.from_file(folder / SentencePieceTokenizer.MODEL_FILE)


def open_dataset(source: Source, tokenizer: Tokenizer, cache: Cache) -> IndexedDataset:
    if isinstance(source, TokenizedSource):
        return IndexedDataset(source.prefix)

    def build(folder: Path) -> None:
        cache.log(f"tokenizing {source.name}")
        reader = source.reader()
        prefixes = [folder / "tokens"]
        write_datasets(reader, tokenizer, prefixes, append_eod=True, workers=None, log=cache.log)
        skipped = reader.lines.summary() if reader.lines.skipped else None
        (folder / "skipped.json").write_text(json.dumps(skipped))

    key = {**source.cache_key(), "tokenizer": tokenizer.fingerprint()}
    folder = cache.entry("tokens", TEXT_VERSION, key, build)
    # Kept with the tokens, so that every run says it, whichever process did the work.
    if skipped := json.loads((folder / "skipped.json").read_text()):
        cache.log(skipped)
    return IndexedDataset(folder / "tokens")
