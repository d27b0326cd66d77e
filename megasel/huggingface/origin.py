"""What a checkpoint records of an imported model, so that an export can give it back."""

from collections.abc import Callable, Iterator
from typing import Any

from megasel.config.run import Config
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import HuggingFaceTokenizer
from megasel.errors import UserError, raise_problems
from megasel.huggingface.hub import (
    CONFIG_FILE,
    GENERATION_FILE,
    JsonObject,
    model_file,
    read_object,
)
from megasel.huggingface.pretrained import Pretrained, has_tokenizer, read_pretrained, text_part

# A checkpoint's manifest stores this record as JSON. Its keys are:
#   config             The model's config.json.
#   generation_config  Its generation_config.json, or None if it has none.
#   tokenizer          The `vocabulary_id` of its tokenizer, or None if it has none.
Origin = dict[str, Any]

# This names the recorded config.json in error messages.
IMPORTED_CONFIG = f"the imported {CONFIG_FILE}"
END_TOKEN_KEY = "eos_token_id"
SPECIAL_TOKEN_KEYS = ("bos_token_id", END_TOKEN_KEY, "pad_token_id")
_LENGTH_KEYS = ("max_length", "max_new_tokens")
# With any of these, the run's tokenizer may not be the model's.
_TOKENIZER_CHOICE_FIELDS = frozenset({"tokenizer_type", "tokenizer_model", "vocab_file"})


def read_origin(config: Config, tokenizer: Tokenizer, warn: Callable[[str], None]) -> Origin | None:
    """Return the origin of the run's --init-from-hf model, or None if it has none.

    It warns of parts of the model that are not imported, and if `tokenizer` is not the model's.
    """
    name = config.run.init_from_hf
    if name is None:
        return None
    config_path = model_file(name, CONFIG_FILE)
    generation_path = model_file(name, GENERATION_FILE)
    origin: Origin = {
        "config": read_object(config_path) if config_path else None,
        "generation_config": read_object(generation_path) if generation_path else None,
    }
    raise_problems(_generation_problems(origin["generation_config"] or {}, str(generation_path)))
    if origin["config"].get("auto_map"):
        warn(f"the code that {name} names in auto_map is not run; its model_type decides")
    if text_part(origin["config"]) != origin["config"]:
        warn(f"only the language model of {name} is imported; an export will not read images")
    _warn_of_balancing_loss(config, origin, warn)

    model_tokenizer = tokenizer if tokenizer.files else None
    if config.given & _TOKENIZER_CHOICE_FIELDS and has_tokenizer(name):
        try:
            model_tokenizer = HuggingFaceTokenizer.from_name(name)
        except UserError as error:
            warn(f"cannot check that this run's tokenizer is that of {name}: {error}")
    origin["tokenizer"] = model_tokenizer.vocabulary_id() if model_tokenizer else None
    if not is_imported_tokenizer(origin, tokenizer):
        warn(
            f"this run's tokenizer has other tokens or another end token than that of {name}, "
            "whose weights were trained with its own tokenizer; to use that one, drop "
            " the tokenizer's flags"
        )
    return origin


def _warn_of_balancing_loss(config: Config, origin: Origin, warn: Callable[[str], None]) -> None:
    """Warn if transformers would train the model with a balancing loss, and the run has none."""
    model = config.model
    if not (model.num_experts and origin["config"].get("output_router_logits")):
        return
    coefficient = imported_model(origin).config["router_aux_loss_coef"]
    if coefficient and "moe_aux_loss_coeff" not in config.given:
        # transformers counts each of a token's choices in full, and averages over the layers.
        nearest = coefficient * model.moe_router_topk / sum(model.expert_layers)
        warn(
            f"{config.run.init_from_hf} sets output_router_logits, so transformers would train it "
            "with a balancing loss, which this run lacks; for a similar one, give "
            f"--moe-aux-loss-coeff {nearest:.3g}"
        )


def is_imported_tokenizer(origin: Origin, tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` is the imported model's, or at least may be.

    Bare token ids may stand for any tokenizer, and a model that came without one may have had any.
    """
    if not tokenizer.files:
        return True
    return origin["tokenizer"] in (None, tokenizer.vocabulary_id())


def imported_model(origin: Origin) -> Pretrained:
    """Return the model as it was imported, before any flag changed it."""
    return read_pretrained(origin["config"], IMPORTED_CONFIG)


def _generation_problems(generation: JsonObject, source: str) -> Iterator[str]:
    """Yield a message for each value of the wrong type, among those that an export reads."""
    for key in (*SPECIAL_TOKEN_KEYS, *_LENGTH_KEYS):
        value = generation.get(key)
        if value is None:
            continue
        numbers = value if key == END_TOKEN_KEY and isinstance(value, list) else [value]
        if not all(type(number) is int for number in numbers):
            yield f"{source} has {key} {value!r:.60}, which must be a whole number; mend it"
