"""What the name of a file says: its format, whether it holds data, and which split it is for."""

import re
from collections.abc import Sequence
from pathlib import PurePath

TEXT_SUFFIXES = (".txt", ".text")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIX = ".parquet"
ARROW_SUFFIXES = (".arrow", ".feather")
DATA_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *TABLE_SUFFIXES, PARQUET_SUFFIX, *ARROW_SUFFIXES)
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
# megasel reads no data from any of these.
ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz", ".tzst", ".zip", ".7z", ".rar", ".lz4", ".br")
UNFINISHED_DOWNLOAD_SUFFIXES = (
    ".aria2",
    ".crdownload",
    ".download",
    ".filepart",
    ".incomplete",
    ".part",
    ".partial",
    ".tmp",
)
# The names of files that lie beside a corpus and describe it.
METADATA_FILE = re.compile(
    r"""
    # Notes, as text or without a suffix.
    ( read_?me([._-][a-z_-]*(v\d+)?(?=\.))?
    | (un)?licen[cs]es?([._-](apache|mit|bsd|[al]?gpl|cc|odc)[\w-]*)?
    # These count only in capitals, since in lower case they may be the titles of texts.
    | (?-i: ABOUT | CHANGES | CONTRIBUTORS | CREDITS | DESCRIPTION | NOTES | TERMS | VERSION
      | LICEN[CS]E[._-][\w-]+ | [A-Z]+[_-]LICEN[CS]E )
    | copying | copyright | notice | citation | changelog | authors | manifest | metadata
    | requirements | urls | file_?list | _success | data(set)?[_-]?card
    # A tokenizer's text files, and the notes in Megatron's cache.
    | (.*-)?merges | vocab | .*dataset-\w+-description
    # A browser adds a number to a second download, as in "README (1).txt".
    ) (\ \(\d+\))? (\.(te?xt|md|rst))?
    # Checksums.
    | (.*[._-])? ((md5|sha\d+)(sums?)? | b2sums? | checksums? | hashes) (\.(te?xt|json|[ct]sv))?
    | ((md5|sha\d+|b2)sums? | checksums) [._-][\w-]+ \.te?xt
    # Descriptions of the data.
    | (.*[._-])? (meta(data)? | manifest | stats | statistics) \.(json|[ct]sv)
    | (index | catalog | schema | info | state | croissant | datapackage) \.(json|[ct]sv)
    | dataset_(infos?|dict) \.json
    # A tokenizer or a model.
    | ((.*[._-])?(tokenizer|vocab|config) | special_tokens_map | added_tokens | chat_template
      | encoder | .*\.index) \.json
    # What the datasets library computed from a saved dataset.
    | cache-.*\.arrow
    """,
    re.IGNORECASE | re.VERBOSE,
)


def uncompressed_name(path: PurePath) -> PurePath:
    """Return the path without its compression suffix: a.jsonl for a.jsonl.gz."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def format_suffix(path: PurePath) -> str:
    """Return the suffix that names the format, in lower case: .jsonl for a.JSONL.gz."""
    return uncompressed_name(path).suffix.lower()


def is_metadata(path: PurePath) -> bool:
    """Return whether the file is named like one that describes a corpus, such as a README."""
    return bool(METADATA_FILE.fullmatch(uncompressed_name(path).name))


def is_data(path: PurePath) -> bool:
    """Return whether the file is named like raw text to train on."""
    return format_suffix(path) in DATA_SUFFIXES and not is_metadata(path)


def is_archive(path: PurePath) -> bool:
    return format_suffix(path) in ARCHIVE_SUFFIXES


# The rest of this module tells which split a file is named for. A "split word" is a word such as
# "train" or "dev". It may label a split, as in wiki.test.txt, or be part of a title, as in
# turing-test.txt.

SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "dev": "valid",
    "eval": "valid",
    "evaluation": "valid",
    "heldout": "valid",
    "holdout": "valid",
    "test": "test",
    "testing": "test",
}
# These label a split only if another name in the listing has a word for training.
WEAK_SPLIT_WORDS = frozenset(("evaluation", "testing"))
# These label a split at the end of any name. No title ends in them, unlike in "test".
LABELS_AT_THE_END = frozenset(("val", "valid", "heldout", "holdout"))
# These label a split anywhere in the name of a file that is not plain text.
LABELS_ANYWHERE = frozenset(("val", "heldout", "holdout"))
# These words tell no file from another. The last two end the prefixes of Megatron's shards.
FILLER_WORDS = frozenset(
    ("of", "v", "set", "data", "dataset", "split", "part", "shard", "chunk", "text", "document")
)
HEX_DIGEST = re.compile(r"\b[0-9a-f]{16,}\b")
# A run of letters, which also ends where camelCase starts a new word.
WORD = re.compile(r"[A-Z]?[a-z]+|[^\W\d_a-z]+(?![a-z])")
# A split word that is joined to another, as in "testset".
COMPOUND_WORD = re.compile(rf"({'|'.join(SPLIT_OF_WORD)})(set|data)")

Words = tuple[str, ...]


def belong_to_split(paths: Sequence[PurePath], split: str) -> list[bool]:
    """Return, for each relative path of a listing, whether `split` should read it.

    A file that is named for no split belongs to all. If no file is named for a held-out `split`,
    those of the other held-out split serve. If that leaves nothing, as when a folder of test files
    is given for training, the user has chosen those files, and all of them belong.
    """
    names = _ListedNames(paths)
    named_splits = [names.split_of_path(path) for path in paths]
    accepted = {split, None}
    if split != "train" and split not in named_splits:
        accepted |= {"valid", "test"}
    belong = [named in accepted for named in named_splits]
    return belong if any(belong) else [True] * len(paths)


def asks_for_held_out_data(pattern: str) -> bool:
    """Return whether a pattern spells out a held-out split, as *_val* does."""
    splits = _splits_in(_words(pattern))
    return "valid" in splits or "test" in splits


class _ListedNames:
    """The names of the files and folders of one listing, each judged beside the others.

    The "topic" of a name is its words without the split words: ("wiki",) for wiki_train.
    """

    def __init__(self, paths: Sequence[PurePath]) -> None:
        stems = {_stem(path) for path in paths}
        folders = {folder for path in paths for folder in path.parent.parts}
        self._words = {name: _words(name) for name in stems | folders}
        self._training_topics: set[Words] = set()
        self._held_out_topics: set[Words] = set()
        self._unlabelled_topics: set[Words] = set()
        for name, words in self._words.items():
            splits = _splits_in(words)
            if "train" in splits:
                self._training_topics.add(self._topic(name))
            elif splits:
                self._held_out_topics.add(self._topic(name))
            elif name in stems:
                self._unlabelled_topics.add(words)

    def split_of_path(self, path: PurePath) -> str | None:
        """Return the split that the file or a folder above it is named for, if any."""
        is_plain_text = format_suffix(path) in TEXT_SUFFIXES
        split = None
        for name in (*path.parent.parts, _stem(path)):
            inner_split = self._split_of_name(name, is_plain_text)
            # An inner name overrules an outer one. But inside a held-out folder, only a bare
            # "train" does: test/train.txt is for training, and test/wiki_train.txt is not.
            if inner_split == "train" and split is not None and self._topic(name):
                continue
            split = inner_split or split
        return split

    def _topic(self, name: str) -> Words:
        return tuple(word for word in self._words[name] if word not in SPLIT_OF_WORD)

    def _split_of_name(self, name: str, is_plain_text: bool) -> str | None:
        split_words = [word for word in self._words[name] if word in SPLIT_OF_WORD]
        if not split_words:
            return None
        if not self._training_topics and WEAK_SPLIT_WORDS.issuperset(split_words):
            return None
        splits = _splits_in(split_words)
        split = "train" if "train" in splits else splits[-1]
        return split if self._is_label(name, split, is_plain_text) else None

    def _is_label(self, name: str, split: str, is_plain_text: bool) -> bool:
        """Return whether the name's word for `split` labels a split, and is no part of a title."""
        words = self._words[name]
        topic = self._topic(name)
        is_held_out = split != "train"
        if not topic:
            return True
        # The name has a counterpart, as wiki_test has in wiki_train.
        if topic in (self._training_topics if is_held_out else self._held_out_topics):
            return True
        # The word stands between dots, as in wiki.test.txt.
        if any(field in SPLIT_OF_WORD for field in name.lower().split(".")[1:]):
            return True

        if words[-1] in SPLIT_OF_WORD:
            if not is_plain_text or words[-1] in LABELS_AT_THE_END:
                return True
            # Plain text may have a title such as turing-test, so its neighbours decide: a bare
            # "train", or a file such as wiki.txt beside wiki_test.txt.
            is_beside_bare_train = is_held_out and () in self._training_topics
            return is_beside_bare_train or topic in self._unlabelled_topics

        # The word comes earlier in the name, as in test_unseen.jsonl.
        if is_plain_text:
            return False
        if words[0] in SPLIT_OF_WORD and is_held_out and self._training_topics:
            return True
        return words[0] == "validation" or not LABELS_ANYWHERE.isdisjoint(words)


def _stem(path: PurePath) -> str:
    """Return the file's name without the suffixes of its format and compression."""
    return uncompressed_name(path).stem if format_suffix(path) in DATA_SUFFIXES else path.name


def _words(name: str) -> Words:
    """Return the meaningful words of a name, in lower case."""
    words = []
    for found in WORD.findall(HEX_DIGEST.sub("", name)):
        word = found.lower()
        if compound := COMPOUND_WORD.fullmatch(word):
            word = compound[1]
        if word not in FILLER_WORDS:
            words.append(word)
    # "held out" and "hold out" count as one word.
    return tuple(re.sub(r"\b(h[eo]ld) out\b", r"\1out", " ".join(words)).split())


def _splits_in(words: Sequence[str]) -> list[str]:
    return [SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD]
