"""What a checkpoint records of an imported model, so that export can give it back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megasel.config.model import ModelConfig
from megasel.config.run import Config
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import HuggingFaceTokenizer
from megasel.errors import UserError
from megasel.huggingface.architectures import Architecture, choose_architecture
from megasel.huggingface.config import has_tokenizer
from megasel.huggingface.hub import CONFIG_FILE, GENERATION_FILE, model_file, read_object
from megasel.huggingface.pretrained import read_pretrained

# The model's `config` and `generation_config`, and the `vocabulary_id` of its `tokenizer`.
Origin = dict[str, Any]
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_origin(config: Config, tokenizer: Tokenizer, warn: Callable[[str], None]) -> Origin | None:
    """That of the --init-from-hf model. It warns if the run's `tokenizer` is not the model's."""
    name = config.run.init_from_hf
    if name is None:
        return None
    paths = {"config": CONFIG_FILE, "generation_config": GENERATION_FILE}
    found = {key: model_file(name, file) for key, file in paths.items()}
    origin: Origin = {key: path and read_object(path) for key, path in found.items()}
    own = tokenizer if tokenizer.files else None
    if config.given & {"tokenizer_type", "tokenizer_model", "vocab_file"} and has_tokenizer(name):
        try:
            own = HuggingFaceTokenizer.from_name(name)
        except UserError as error:
            warn(f"cannot check that this run's tokenizer is that of {name}: {error}")
    origin["tokenizer"] = own and own.vocabulary_id()
    if not is_own_tokenizer(origin, tokenizer):
        warn(
            f"this run's tokenizer has other tokens or another end token than that of {name}, "
            "whose weights know only their own; to use the model's, drop the tokenizer's flags"
        )
    return origin


def is_own_tokenizer(origin: Origin, tokenizer: Tokenizer | None) -> bool:
    """Bare ids may stand for any tokenizer, and a model without one may have had any."""
    if tokenizer is None or not tokenizer.files:
        return True
    return origin["tokenizer"] in (None, tokenizer.vocabulary_id())


def original_dtype(origin: Origin) -> str | None:
    name = origin["config"].get("dtype") or origin["config"].get("torch_dtype")
    return name if name in ("float32", "bfloat16", "float16") else None


def restored_config(
    origin: Origin, architecture: Architecture, written: dict[str, Any]
) -> dict[str, Any]:
    """The imported config.json, with those keys of `written` that the user's flags changed."""
    original = origin["config"]
    pretrained = read_pretrained(original, f"the imported {CONFIG_FILE}")
    model = replace(ModelConfig(), **pretrained.defaults | pretrained.flags)
    imported = choose_architecture(model, may_be_qwen2=True)
    if imported.model_type != architecture.model_type:
        return {key: original.get(key) for key in SPECIAL_IDS} | written
    unchanged = {k for k, value in imported.settings.items() if written[k] == value}
    unchanged |= {"model_type", "architectures"} if "architectures" in original else {"model_type"}
    return original | {key: value for key, value in written.items() if key not in unchanged}
