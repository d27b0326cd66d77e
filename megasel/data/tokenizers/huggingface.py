"""Tokenizers that the `tokenizers` library runs: tokenizer.json, and GPT-2's two files."""

import importlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from megasel.config.textfile import read_settings_text
from megasel.data.tokenizers.base import Tokenizer, read_tokenizer_file
from megasel.errors import UserError

MAIN_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
# Not needed to encode, but they name the end token, and an exported model should have them.
SIDE_FILES = (SETTINGS_FILE, "special_tokens_map.json", "chat_template.jinja")
GPT2_FILES = ("vocab.json", "merges.txt")
USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class HuggingFaceTokenizer(Tokenizer):
    kind = "huggingface"
    name = "Hugging Face"

    def __init__(self, files: dict[str, bytes], origin: str) -> None:
        library = require("tokenizers")
        try:
            self._tokenizer = library.Tokenizer.from_str(files[MAIN_FILE].decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(
                f"{origin} is not a Hugging Face tokenizer ({error}); give a whole {MAIN_FILE}"
            ) from None
        # A file saved from fine-tuning may ask for both, which would cut or pad every document.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.files = files
        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=0) + 1
        # What transformers would be told about the tokenizer.
        self.settings = _read_settings(files, origin)
        self._tokenizer.encode_special_tokens = self.settings.get("split_special_tokens") is True
        ids = [
            self.declared_token("eos_token"),
            *map(self._tokenizer.token_to_id, USUAL_END_TOKENS),
        ]
        self.eod = next((token for token in ids if token is not None), None)

    @classmethod
    def from_name(cls, name: str) -> Self:
        """From a tokenizer.json, a model's folder, or a model's name on the hub."""
        path = Path(name).expanduser()
        if not path.exists():
            if path.suffix == ".json" or name.startswith(("/", ".", "~")):
                raise UserError(f"there is no tokenizer {name}; check --tokenizer-model")
            path = download(
                name,
                [MAIN_FILE, *SIDE_FILES, *GPT2_FILES],
                failure=f"the tokenizer {name} is no local path",
                remedy="check the name, or download it and give its folder",
            )
        folder, main = (path, path / MAIN_FILE) if path.is_dir() else (path.parent, path)
        files = {
            side: read_tokenizer_file(folder / side)
            for side in SIDE_FILES
            if (folder / side).exists()
        }
        if main.exists():
            files[MAIN_FILE] = read_tokenizer_file(main)
        elif all((folder / file).exists() for file in GPT2_FILES):
            files[MAIN_FILE] = _convert_gpt2(*(folder / file for file in GPT2_FILES))
        else:
            raise UserError(
                f"{name} has no {MAIN_FILE}; for a SentencePiece model, give its file and "
                "--tokenizer-type SentencePieceTokenizer"
            )
        return cls(files, name)

    @classmethod
    def from_gpt2_files(cls, vocab_file: Path, merge_file: Path) -> Self:
        return cls({MAIN_FILE: _convert_gpt2(vocab_file, merge_file)}, str(vocab_file))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files, MAIN_FILE)

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        # The library sizes its own thread pool.
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False)

    def declared_token(self, role: str) -> int | None:
        """The token that the settings name as `role`, such as eos_token."""
        token = self.settings.get(role)
        name = token.get("content") if isinstance(token, dict) else token
        return self._tokenizer.token_to_id(name) if isinstance(name, str) else None

    def token_name(self, token: int) -> str:
        return self._tokenizer.id_to_token(token)


def _read_settings(files: dict[str, bytes], origin: str) -> dict[str, Any]:
    """The side files' keys. Of two values the first file's counts, unless it is null."""
    settings: dict[str, Any] = {}
    for file in (name for name in SIDE_FILES if name in files and name.endswith(".json")):
        try:
            values = json.loads(files[file]).items()
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"{file} of {origin} is not a JSON object; copy it again") from None
        settings |= {key: value for key, value in values if settings.get(key) is None}
    return settings


def _convert_gpt2(vocab_file: Path, merge_file: Path) -> bytes:
    library = require("tokenizers")
    vocab_text = read_settings_text(vocab_file, "the vocabulary")
    lines = read_settings_text(merge_file, "the merge file").split("\n")
    merges = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    try:
        tokenizer = library.Tokenizer(library.models.BPE(json.loads(vocab_text), merges))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(
            f"{vocab_file} and {merge_file} are not a GPT-2 vocabulary and its merges ({error}); "
            "check --vocab-file and --merge-file"
        ) from None
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    if tokenizer.token_to_id(USUAL_END_TOKENS[0]) is not None:
        tokenizer.add_special_tokens([USUAL_END_TOKENS[0]])
    return tokenizer.to_str().encode()


def download(
    name: str, files: Sequence[str], failure: str, remedy: str, revision: str | None = None
) -> Path:
    """The cache's folder with those of `files` that the hub has. `failure` opens the error."""
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # Its errors differ by version and by HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{failure}, and the Hugging Face hub did not give it ({reason}); {remedy}"
        ) from None


def require(module: str, needed_by: str = "this tokenizer") -> ModuleType:
    """Import a package of the hf extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"{needed_by} needs the package {module}; install megasel's hf extra, or run "
            f"pip install {module}"
        ) from None
