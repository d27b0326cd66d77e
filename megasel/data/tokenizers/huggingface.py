"""Hugging Face tokenizers, held as the files that transformers saves for them.

transformers decides the ids once, when a tokenizer is loaded. After that, the `tokenizers` library
runs the saved tokenizer.json. So worker processes import neither transformers nor torch, and a
checkpoint keeps its ids whichever version of transformers is installed later.
"""

import importlib
import json
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from megasel.config.textfile import read_settings_text
from megasel.data.tokenizers.base import Tokenizer, read_tokenizer_file
from megasel.errors import UserError

MAIN_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
GPT2_FILES = ("vocab.json", "merges.txt")
GPT2_END_TOKEN = "<|endoftext|>"
# A tokenizer that names no end token gets the first of these that it has.
USUAL_END_TOKENS = (GPT2_END_TOKEN, "<|end_of_text|>", "</s>", "<eos>")
ROLES_OTHER_THAN_PAD = ("bos", "eos", "unk", "sep", "cls", "mask")
# These settings say how a tokenizer was loaded, which must not change its fingerprint.
LOADING_SETTINGS = ("is_local", "local_files_only", "mistral_format")


class HuggingFaceTokenizer(Tokenizer):
    """The tokenizer in a tokenizer.json, with the settings of any tokenizer_config.json."""

    kind = "huggingface"
    name = "Hugging Face"

    def __init__(
        self,
        files: dict[str, bytes],
        eod: int | None,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
    ) -> None:
        self.files = files
        self.eod = eod
        self.prefix = tuple(prefix)
        self.suffix = tuple(suffix)
        self._tokenizer = _library_tokenizer(files)
        self.settings: dict[str, Any] = json.loads(files.get(SETTINGS_FILE, "{}"))
        self._tokenizer.encode_special_tokens = self.settings.get("split_special_tokens") is True
        self.vocab_size = max(self.vocabulary().values(), default=0) + 1
        # These are the library's `AddedToken`s, by their ids.
        self.added_tokens: dict[int, Any] = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = frozenset(self.added_tokens)
        self.pad = self._token_for_role("pad")
        other_special_ids = {eod, *prefix, *suffix}
        other_special_ids.update(map(self._token_for_role, ROLES_OTHER_THAN_PAD))
        self.pad_is_ambiguous = self.pad is not None and self.pad in other_special_ids

    def _token_for_role(self, role: str) -> int | None:
        token = token_text(self.settings.get(f"{role}_token"))
        return self._tokenizer.token_to_id(token) if isinstance(token, str) else None

    @classmethod
    def from_name(cls, name: str, **settings: Any) -> Self:
        """Load a tokenizer.json, a model's folder, or a model's name on the hub.

        `settings` are passed on to `AutoTokenizer.from_pretrained`.
        """
        transformers = import_hf_package("transformers")
        path = Path(name)
        if path.is_file():
            source = str(path.parent)
            settings["tokenizer_file"] = str(path)
        elif path.exists():
            source = str(path)
        elif path.suffix == ".json" or name.startswith(("/", ".", "~")):
            raise UserError(f"there is no tokenizer {name}; check --tokenizer-model")
        else:
            source = name
        loader = transformers.AutoTokenizer
        try:
            _check_class(source)
            loaded = loader.from_pretrained(
                source, trust_remote_code=False, mistral_format=False, **settings
            )
            if not loaded.is_fast:
                raise ValueError(f"{type(loaded).__name__} has no {MAIN_FILE}")
            if _end_token(loaded) is None:
                _adopt_configured_end_token(loaded, _model_config(source).get("eos_token_id"))
            return cls._from_transformers(loaded)
        except Exception as error:  # The libraries raise nothing narrower.
            raise UserError(
                f"transformers cannot load the tokenizer {name} ({summarize_error(error)}); give "
                f"a whole {MAIN_FILE}, its folder, or a name on the hub (with HF_TOKEN if it is "
                "gated)"
            ) from None

    @classmethod
    def _from_transformers(cls, loaded: Any) -> Self:
        # Encoding any text shows what is added around it, since added tokens have no sequence id.
        text = loaded.decode(range(min(len(loaded), 1000)))
        encoding = loaded(text, verbose=False)
        sequence_ids = encoding.sequence_ids()
        text_indices = [index for index, each in enumerate(sequence_ids) if each is not None]
        if not text_indices or len(loaded) == len(loaded.added_tokens_decoder):
            raise ValueError("it has no vocabulary")
        prefix = encoding.input_ids[: text_indices[0]]
        suffix = encoding.input_ids[text_indices[-1] + 1 :]

        for key in LOADING_SETTINGS:
            loaded.init_kwargs.pop(key, None)
        files = {}
        with tempfile.TemporaryDirectory() as folder:
            loaded.save_pretrained(folder, save_jinja_files=False)
            for name in (MAIN_FILE, SETTINGS_FILE):
                files[name] = read_tokenizer_file(Path(folder, name))
        return cls(files, _end_token(loaded), prefix, suffix)

    @classmethod
    def from_gpt2_files(cls, vocab_file: Path, merge_file: Path) -> Self:
        """Load the files of Megatron's GPT2BPETokenizer."""
        library = import_hf_package("tokenizers")
        with tempfile.TemporaryDirectory() as folder:
            # The library reads only UTF-8 without a byte-order mark, so it gets such copies.
            vocab_copy, merge_copy = (Path(folder, name) for name in GPT2_FILES)
            vocab_copy.write_text(read_settings_text(vocab_file, "the vocabulary"), "utf-8")
            merge_copy.write_text(read_settings_text(merge_file, "the merges").strip(), "utf-8")
            try:
                bpe = library.ByteLevelBPETokenizer.from_file(str(vocab_copy), str(merge_copy))
            except Exception as error:  # The library raises nothing narrower.
                raise UserError(
                    f"{vocab_file} and {merge_file} are not a GPT-2 vocabulary and its merges "
                    f"({error}); check --vocab-file and --merge-file"
                ) from None
        if bpe.token_to_id(GPT2_END_TOKEN) is not None:
            bpe.add_special_tokens([GPT2_END_TOKEN])
        return cls({MAIN_FILE: bpe.to_str().encode()}, _usual_end_token(bpe))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments, so that a worker process sets all options again."""
        return type(self), (self.files, self.eod, self.prefix, self.suffix)

    def with_setting(self, name: str, value: Any) -> Self:
        """Return the tokenizer with this value in its tokenizer_config.json."""
        if self.settings.get(name) == value:
            return self
        settings = json.dumps({**self.settings, name: value}, indent=2).encode()
        return type(self)(
            {**self.files, SETTINGS_FILE: settings}, self.eod, self.prefix, self.suffix
        )

    def for_rendered_text(self) -> Any:
        """Return the library's tokenizer for a chat template's output, with untrimmed offsets."""
        tokenizer = _library_tokenizer(self.files)
        tokenizer.post_processor = import_hf_package("tokenizers").processors.Sequence([])
        return tokenizer

    @property
    def min_embeddings(self) -> int:
        """Count no added token such as <image>, which needs an embedding only if a text has it."""
        ordinary_ids = set(self.vocabulary().values()) - self.added_ids
        return max([*ordinary_ids, *self.prefix, *self.suffix, self.eod or 0]) + 1

    @property
    def file_adds_tokens(self) -> bool:
        """Return whether tokenizer.json itself puts tokens around a text.

        A run that began under checkpoint format 1 has no `prefix` or `suffix` even then.
        """
        return bool(self._tokenizer.num_special_tokens_to_add(False))

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        # The library sizes its own thread pool.
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()


def _library_tokenizer(files: dict[str, bytes]) -> Any:
    """Return the `tokenizers` library's tokenizer for these files, which neither cuts nor pads."""
    library = import_hf_package("tokenizers")
    tokenizer = library.Tokenizer.from_str(files[MAIN_FILE].decode("utf-8-sig"))
    # A file saved from fine-tuning may ask for both, which would cut or pad every document.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def token_text(token: Any) -> Any:
    """Return the text of a token in the settings. Older files describe a token as an object."""
    return token.get("content") if isinstance(token, dict) else token


def tokenizer_class(name: object) -> type | None:
    """Return the class of transformers that a tokenizer_class setting names, if there is one.

    Raise `ValueError` if it names something that is no tokenizer.
    """
    transformers = import_hf_package("transformers")
    for spelling in (str(name).removesuffix("Fast"), str(name), f"{name}Fast"):
        found = getattr(transformers, spelling, None)
        if not found:
            continue
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedTokenizerBase):
            return found
        raise ValueError(f"its tokenizer_class {name} is no tokenizer")
    return None


def _check_class(source: str) -> None:
    """Refuse a tokenizer_class that is no tokenizer.

    AutoTokenizer calls any class that the files name, even one that would fetch or run code.
    """
    auto = import_hf_package("transformers.models.auto.tokenization_auto")
    for settings in (auto.get_tokenizer_config(source), _model_config(source)):
        tokenizer_class(settings.get("tokenizer_class"))


def _model_config(source: str) -> dict[str, Any]:
    try:
        config, _ = import_hf_package("transformers").PreTrainedConfig.get_config_dict(source)
    except OSError:
        return {}  # A tokenizer on its own has no config.json.
    return config


def _end_token(loaded: Any) -> int | None:
    if loaded.eos_token_id is not None:
        return loaded.eos_token_id
    return _usual_end_token(loaded.backend_tokenizer)


def _usual_end_token(library_tokenizer: Any) -> int | None:
    ids = map(library_tokenizer.token_to_id, USUAL_END_TOKENS)
    return next((token for token in ids if token is not None), None)


def _adopt_configured_end_token(loaded: Any, eos_token_id: object) -> None:
    """Use the `eos_token_id` of the model's config.json, if that is a special token.

    Otherwise it is a mere default of the model's class, and stands for a piece of ordinary text.
    """
    if isinstance(eos_token_id, list):
        eos_token_id = eos_token_id[0] if eos_token_id else None
    if type(eos_token_id) is not int:
        return
    added = loaded.added_tokens_decoder.get(eos_token_id)
    if added is not None and added.special:
        loaded.eos_token = added.content


def summarize_error(error: Exception) -> str:
    """Return a library's error message, on one line and cut short."""
    return textwrap.shorten(str(error), 240, placeholder=" ...") or type(error).__name__


def import_hf_package(module: str, needed_by: str = "this tokenizer") -> ModuleType:
    """Import a package of the hf extra, or tell the user how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"{needed_by} needs the package {module}; install megasel's hf extra, or run "
            f"pip install {module}"
        ) from None
