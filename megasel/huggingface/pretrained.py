"""Turning a Hugging Face config.json into model flags, and giving them to a run that imports it.

This is the first half of --init-from-hf, and it downloads no weights. `load` is the second half.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.config.flag import flags_of
from megasel.config.model import LLAMA3_FIELDS, UNSCALED, YARN_FIELDS, ModelConfig
from megasel.config.run import Config
from megasel.config.training import PRETRAINED_LR
from megasel.data.messages import log_nothing
from megasel.data.sources import TextSource, find_blends, sources_in
from megasel.data.tokenizers.huggingface import (
    GPT2_FILES,
    MAIN_FILE,
    import_hf_package,
    summarize_error,
)
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import UserError, raise_problems
from megasel.huggingface.equivalence import Difference, describe_field, differences
from megasel.huggingface.families import IMPORTABLE_FAMILIES, Family, model_with_explicit_sizes
from megasel.huggingface.hub import (
    JsonObject,
    config_file,
    model_file,
    read_object,
    without_loader_keys,
)
from megasel.huggingface.settings import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ModelFields,
    UnsupportedError,
)

MODEL_TYPES = tuple(family.model_type for family in IMPORTABLE_FAMILIES)
# For each type of model that also reads images, the type of its language model.
_TEXT_MODEL_TYPES = {"gemma3": "gemma3_text"}
# Such a model gives these keys outside its `text_config`.
_MULTIMODAL_OUTER_KEYS = ("eos_token_id", "tie_word_embeddings", "quantization_config")
# Every family requires these values, as well as its own `required_values`.
_REQUIRED_VALUES = {
    "is_causal": True,
    "add_cross_attention": False,
    "pruned_heads": {},
    "per_layer_config": {},
}


# Reading a config.json. In each function, `source` names the file in error messages.


@dataclass(frozen=True)
class Pretrained:
    """The model that a config.json describes."""

    family: Family
    # The fields that the file leaves open have megasel's defaults.
    model: ModelConfig
    vocab_size: int
    # The config.json as transformers reads it, with every default filled in.
    config: JsonObject = field(compare=False)


def text_part(config: JsonObject) -> JsonObject:
    """Return the config.json of the language model alone, if the model also reads images."""
    text_type = _TEXT_MODEL_TYPES.get(str(config.get("model_type")))
    text_config = config.get("text_config")
    if text_type is None or not isinstance(text_config, dict):
        return config
    outer = {key: config[key] for key in _MULTIMODAL_OUTER_KEYS if key in config}
    return text_config | outer | {"model_type": text_type}


def language_model_keys(config: JsonObject) -> JsonObject:
    """Return the keys of a config.json that describe the language model, without its dtype."""
    keys = without_loader_keys(text_part(config))
    return {key: value for key, value in keys.items() if key not in ("dtype", "torch_dtype")}


def family_of(config: JsonObject, source: str) -> Family:
    """Return the family of a config.json, or refuse a model type that cannot be imported."""
    model_type = text_part(config).get("model_type")
    if model_type == "mistral" and "layer_types" in config:
        model_type = "ministral"  # AutoConfig.from_pretrained does the same.
    for family in IMPORTABLE_FAMILIES:
        if family.model_type == model_type:
            return family
    found = f"model_type {model_type}" if model_type else "no model_type"
    raise UserError(f"{source} has {found}; give a model of type {', '.join(MODEL_TYPES)}")


def read_pretrained(config: JsonObject, source: str) -> Pretrained:
    """Return the model that a config.json describes, or refuse one that megasel cannot compute."""
    family = family_of(config, source)
    keys = copy.deepcopy(language_model_keys(config)) | {"model_type": family.model_type}
    layers = keys.get("num_hidden_layers")
    if isinstance(layers, int):
        # This is checked early, because transformers builds a list with an entry for each layer.
        _converted_like_flags({"num_layers": layers}, source)
    transformers = import_hf_package("transformers", "--init-from-hf")
    try:
        loaded = transformers.AutoConfig.for_model(**keys)
        if hasattr(loaded, "rope_parameters"):
            # A transformers model calls this too, which merges in the older rope keys.
            loaded.standardize_rope_params()
        completed = loaded.to_dict()
        unsupported = list(_unsupported_settings(completed, family))
        try:
            fields = family.read(completed)
        except UnsupportedError as error:
            unsupported.append(str(error))
    except Exception as error:  # transformers raises nothing narrower.
        raise UserError(f"{source} is not valid ({summarize_error(error)}); mend it") from None
    raise_problems(
        f"{source} has {setting}, which megasel cannot reproduce; choose a model without it"
        for setting in unsupported
    )

    fields = _converted_like_flags(fields | {"vocab_size": completed["vocab_size"]}, source)
    vocab_size = fields.pop("vocab_size")
    pad_id = completed.get("pad_token_id")
    # As in torch's Embedding, a negative index counts from the end.
    if family.has_padding_idx and isinstance(pad_id, int) and -vocab_size <= pad_id < vocab_size:
        fields["embedding_padding_idx"] = pad_id % vocab_size
    model = model_with_explicit_sizes(fields)
    _check_heads(model, family, source)
    if model.num_experts:
        _check_router(model, source)
    return Pretrained(family, model, vocab_size, completed)


def _unsupported_settings(config: JsonObject, family: Family) -> Iterator[str]:
    """Yield the settings that change the result and that no `Setting` of the family reads."""
    if config.get("quantization_config"):
        yield "quantized weights (quantization_config)"
    for key, required in (_REQUIRED_VALUES | family.required_values).items():
        if config.get(key) not in (None, required):
            yield f"{key} {config[key]!r:.60}"
    for layer_type in config.get("layer_types") or ():
        if layer_type not in (FULL_ATTENTION, SLIDING_ATTENTION):
            yield f"{layer_type} in layer_types"


def _converted_like_flags(fields: ModelFields, source: str) -> ModelFields:
    """Convert each value as its flag would, so that it has the flag's type and limits."""
    converted = {}
    for flag in (*flags_of(ModelConfig), *flags_of(TokenizerConfig)):
        if flag.field not in fields:
            continue
        value = fields[flag.field]
        if value is None and flag.default is None:
            continue
        try:
            converted[flag.field] = flag.convert([str(value)])
        except ValueError as error:
            raise UserError(
                f"{source} implies {flag.name} {value!r:.60}, which {error}; mend it"
            ) from None
    return converted


def _check_heads(model: ModelConfig, family: Family, source: str) -> None:
    heads = model.num_attention_heads
    groups_divide_heads = heads % model.query_groups == 0
    suits_width = model.hidden_size % heads == 0 or not family.heads_must_divide_width
    if not (groups_divide_heads and suits_width and model.head_size):
        raise UserError(
            f"{source} has {heads} heads, which do not suit its hidden size of "
            f"{model.hidden_size} and its {model.query_groups} key-value heads; mend it"
        )


def _check_router(model: ModelConfig, source: str) -> None:
    """Refuse here what a run's own checks would refuse, since their remedies change the model."""
    if model.moe_router_topk > model.num_experts:
        raise UserError(
            f"{source} has num_experts_per_tok {model.moe_router_topk}, but only "
            f"{model.num_experts} experts; mend it"
        )
    if model.moe_router_topk == 1 and model.softmax_follows_topk:
        raise UserError(
            f"{source} has num_experts_per_tok 1 and rescales that expert's weight to 1, so its "
            "router cannot learn; choose another model"
        )


# Giving a run the model's flags. In each function, `name` is the value of --init-from-hf.


def with_pretrained_shape(config: Config) -> Config:
    """Return `config` with the shape, tokenizer and defaults of its --init-from-hf model, if any.

    A flag that contradicts the model is refused. Call this between `read_config` and `validated`.
    """
    name = config.run.init_from_hf
    if name is None:
        return config
    path = config_file(name)
    pretrained = read_pretrained(read_object(path), str(path))
    given = {field: value for field, value in vars(config.model).items() if field in config.given}
    allowed = _with_extended_context(pretrained.model, given)
    model = replace(allowed, **given)
    if "seq_length" not in given:
        model = replace(model, seq_length=min(model.seq_length, model.max_positions))
    tokenizer = _tokenizer_flags(config.tokenizer, pretrained, name)

    problems = list(_contradictions(allowed, given, name))
    if not allowed.rotary_size and model.seq_length > allowed.max_positions:
        problems.append(
            f"--seq-length {model.seq_length} is above the {allowed.max_positions} positions that "
            f"{name} has learned; lower it"
        )
    if config.tokenizer.vocab_size not in (None, tokenizer.vocab_size):
        problems.append(
            f"--vocab-size {config.tokenizer.vocab_size} contradicts {name}, which has "
            f"--vocab-size {tokenizer.vocab_size}; drop the flag"
        )
    raise_problems(problems)

    optimizer = config.optimizer
    if "lr" not in config.given:
        optimizer = replace(optimizer, lr=max(PRETRAINED_LR, optimizer.min_lr))
    return replace(config, model=model, tokenizer=tokenizer, optimizer=optimizer)


def _with_extended_context(model: ModelConfig, given: ModelFields) -> ModelConfig:
    """Apply those of the `given` flags that extend a rotary model's context.

    These may differ from the model's own, since rotary positions have no weights. A lower base or
    no scaling is not applied, because it more likely comes from another model's launch script.
    """
    if not model.rotary_size:
        return model
    changes = {field: given[field] for field in LLAMA3_FIELDS + YARN_FIELDS if field in given}
    for base_field in ("rotary_base", "window_rotary_base"):
        own_base = getattr(model, base_field)
        given_base = given.get(base_field)
        if own_base and given_base and given_base > own_base:
            changes[base_field] = given_base
    switches = {field: given.get(field, off) for field, off in UNSCALED.items()}
    given_scalings = replace(model, **switches).rope_scalings
    if given_scalings:
        changes |= switches
    if given_scalings == ["yarn"] and model.rope_scalings != ["yarn"]:
        changes.setdefault("yarn_original_max_position_embeddings", model.max_positions)
    return replace(model, **changes)


def _contradictions(allowed: ModelConfig, given: ModelFields, name: str) -> Iterator[str]:
    """Yield a message for each `given` flag that would make the model differ from `allowed`."""
    found = differences(replace(allowed, **given), allowed)
    # The padding index changes only gradients, so `differences` does not compare it.
    own_index = allowed.embedding_padding_idx
    given_index = given.get("embedding_padding_idx", own_index)
    if given_index != own_index:
        found["embedding_padding_idx"] = Difference(given_index, own_index)
    # The other fields mostly differ as a result of the given ones, so they are named only if no
    # given one differs.
    blamed_fields = [field for field in found if field in given] or list(found)
    for blamed in blamed_fields:
        asked, needed = found[blamed]
        yield (
            f"{describe_field(blamed, asked)} contradicts {name}, which has "
            f"{describe_field(blamed, needed)}; drop the flag"
        )


def has_tokenizer(name: str) -> bool:
    """Return whether the model comes with a tokenizer of any kind."""
    vocab_file, _ = GPT2_FILES
    files = (MAIN_FILE, SentencePieceTokenizer.MODEL_FILE, vocab_file)
    return any(model_file(name, file) for file in files)


def _tokenizer_flags(given: TokenizerConfig, pretrained: Pretrained, name: str) -> TokenizerConfig:
    """Give the flags the model's vocabulary size and, unless they name files, its tokenizer."""
    # NullTokenizer's --vocab-size does not count the end token that it adds.
    added_tokens = 1 if given.adds_end_token else 0
    flags = replace(given, vocab_size=pretrained.vocab_size - added_tokens)
    if given.has_files:
        return flags
    if given.kind in (None, "huggingface") and has_tokenizer(name):
        return replace(flags, tokenizer_type="HuggingFaceTokenizer", tokenizer_model=name)
    if given.kind == "sentencepiece":
        model_path = model_file(name, SentencePieceTokenizer.MODEL_FILE)
        if model_path:
            return replace(flags, tokenizer_model=str(model_path))
    # Qwen2 also has a vocab.json and a merges.txt, but it splits text by other rules than GPT-2.
    if given.kind == "gpt2" and pretrained.family.model_type == "gpt2":
        vocab_path, merges_path = (model_file(name, file) for file in GPT2_FILES)
        if vocab_path and merges_path:
            return replace(flags, vocab_file=str(vocab_path), merge_file=str(merges_path))
    return flags


def check_text_has_tokenizer(config: Config) -> None:
    """Refuse to train an imported model on raw text if neither it nor the user has a tokenizer.

    A new tokenizer would be trained, whose ids mean nothing to the weights. A plan does not need
    this check. Call it after `with_pretrained_shape`.
    """
    tokenizer = config.tokenizer
    data_problems = config.data.problems(trains=not config.run.skip_train)
    if any(tokenizer.problems()) or any(data_problems):
        return  # `validated` reports those.
    if tokenizer.kind != "null" and not tokenizer.has_files and _reads_text(config.data):
        raise UserError(
            f"{config.run.init_from_hf} has no tokenizer to read text with; give "
            "--tokenizer-model, tokenized data or --mock-data"
        )


def _reads_text(data: DataConfig) -> bool:
    try:
        sources = sources_in(find_blends(data, log_nothing))
    except UserError:
        # The run reports this error itself, unless it resumes and reads the paths as it did before.
        return False
    if not sources:
        return not data.mock_data  # The default corpus is text.
    return any(isinstance(source, TextSource) for source in sources)
