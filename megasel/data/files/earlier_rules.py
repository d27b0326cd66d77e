"""The "earlier rules": how megasel found and read raw text before checkpoint format 3.

A run that began then must resume with the tokens that it had, so nothing here may change. Under
these rules a folder also gives its held-out files, its notes and its repeated files. A table is
read as plain text, and a conversation is merely a bad line.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from megasel.data.files.documents import DocumentReader
from megasel.data.files.formats import Format
from megasel.data.files.listing import Listing
from megasel.data.files.streams import Input, Pipe
from megasel.data.files.textfiles import TextFile

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
DATA_SUFFIXES = (".txt", ".text", *JSON_SUFFIXES, ".parquet")
HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|merges|.*dataset-\w+-description)\.te?xt"
    r"|(metadata|config|vocab|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json",
    re.IGNORECASE,
)


class EarlierListing(Listing):
    """A folder or a pattern under the earlier rules."""

    def _files_named_as_text(self) -> list[Path]:
        files = self._files_with_data_suffix()
        return [path for path in files if not METADATA_FILE.fullmatch(path.name)]

    def _choose_text_files(self) -> list[Path]:
        files = self._files_with_data_suffix()
        # Metadata was left out only beside Parquet or Zstandard files.
        if any(path.suffix.lower() in (".parquet", ".zst") for path in files):
            files = self._files_named_as_text()
        if self._is_pattern and not files and not self._shard_files:
            return self._files
        return files

    def _choose_shards(self, prefixes: Sequence[Path]) -> list[Path]:
        return list(prefixes)

    def _files_with_data_suffix(self) -> list[Path]:
        zstd_twins = {Path(f"{path}.zst") for path in self._files}
        files = [path for path in self._files if _format_suffix(path) in DATA_SUFFIXES]
        return [path for path in files if path.name not in HUB_METADATA and path not in zstd_twins]


class EarlierDocumentReader(DocumentReader):
    """Reads documents under the earlier rules."""

    refuses_chat_data = False

    def _guess_text_format(self, path: Input, file: TextFile) -> Format:
        return Format.LINES

    def _is_named_json(self, path: Input) -> bool:
        return not isinstance(path, Pipe) and _format_suffix(path) in JSON_SUFFIXES


def _format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix
