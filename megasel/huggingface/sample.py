"""Continuing a text, which transformers generates from a temporary export of the weights.

The run's own tokenizer encodes and decodes the text, so the ids are the same as in training.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from megasel.checkpoint.reader import Checkpoint, open_checkpoint
from megasel.config.commands import SampleConfig
from megasel.data.chat.encoder import ChatEncoder
from megasel.data.chat.template import ChatTemplate, with_chat_template
from megasel.data.files.textfiles import BadRecord
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import import_hf_package
from megasel.errors import UserError
from megasel.huggingface.architectures import choose_architecture
from megasel.huggingface.export import choose_tokenizer, write_weights
from megasel.huggingface.hub import CONFIG_FILE
from megasel.huggingface.metadata import default_dtype, stop_tokens
from megasel.huggingface.origin import SPECIAL_TOKEN_KEYS

_COMMAND = "megasel sample"


def import_auto_model() -> Any:
    """Import and return transformers' `AutoModelForCausalLM`. The first call takes seconds."""
    transformers = import_hf_package("transformers", _COMMAND)
    # Every model needs this module, which transformers would import only when it loads one.
    import_hf_package("transformers.modeling_utils", _COMMAND)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM


def continue_prompt(flags: SampleConfig, log: Callable[[str], None]) -> str:
    """Return the prompt, followed by what the model writes after it, or with --chat its answer."""
    checkpoint = open_checkpoint(flags.load, log)
    tokenizer = choose_tokenizer(flags.tokenizer_model, checkpoint)
    end_tokens = stop_tokens(checkpoint, tokenizer)
    if flags.chat:
        template = _chat_template(tokenizer, checkpoint)
        prompt = _encode_message(flags.prompt, template)
        end_tokens = [*end_tokens, *template.end_tokens()]
    else:
        prompt = _encode_text(flags.prompt, tokenizer)
    _check_prompt(prompt, tokenizer, checkpoint)
    context = checkpoint.model.max_positions
    max_new_tokens = min(flags.max_new_tokens, context - len(prompt))
    with _exported_model(checkpoint, flags.dtype) as model:
        log(f"sampling from {checkpoint.path}")
        new_tokens = _generate(model, prompt, max_new_tokens, end_tokens, flags)
    if new_tokens[-1] in end_tokens:
        new_tokens.pop()
        ended = "its turn" if flags.chat else "the document"
        log(f"the model ended {ended} after {len(new_tokens)} tokens")
    elif max_new_tokens < flags.max_new_tokens:
        log(f"stopped after {max_new_tokens} tokens, where the model's context of {context} ends")
    # The new tokens are decoded with the prompt, since alone the first could lose its space.
    decoded = tokenizer.decode(prompt + new_tokens)
    prompt_length = len(tokenizer.decode(prompt))
    return ("" if flags.chat else flags.prompt) + decoded[prompt_length:]


def _chat_template(tokenizer: Tokenizer, checkpoint: Checkpoint) -> ChatTemplate:
    try:
        with_template = with_chat_template(tokenizer, None)
    except UserError:
        raise UserError(
            "the run's tokenizer has no chat template; drop --chat, or train with --sft first"
        ) from None
    return ChatTemplate(with_template, checkpoint.chat_template_date)


def _encode_message(text: str, template: ChatTemplate) -> list[int]:
    try:
        return ChatEncoder(template).prompt_tokens(text)
    except BadRecord as error:
        raise UserError(f"for this --prompt, {error.problem}; give another") from None


def _encode_text(text: str, tokenizer: Tokenizer) -> list[int]:
    refusal = tokenizer.refusal([text])
    if refusal:
        raise UserError(
            f"the run had only token ids, and {refusal}; give --prompt as ids with spaces between "
            "them, or give the --tokenizer-model that wrote the run's data"
        )
    text_tokens = tokenizer.encode(text)
    if not text_tokens:
        raise UserError("the run's tokenizer finds no token in --prompt; give some text")
    return [*tokenizer.prefix, *text_tokens]


def _check_prompt(prompt: list[int], tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
    """Refuse a prompt that the model cannot continue."""
    context = checkpoint.model.max_positions
    if len(prompt) >= context:
        raise UserError(
            f"--prompt has {len(prompt)} tokens, and the model's context holds {context}; "
            "shorten it, so that there is room to continue"
        )
    highest = max(prompt)
    if highest >= checkpoint.vocab_size:
        raise UserError(
            f"--prompt holds {tokenizer.decode([highest])!r}, a token for which the model has no "
            "embedding; take it out"
        )


@contextmanager
def _exported_model(checkpoint: Checkpoint, dtype_name: str | None) -> Iterator[Any]:
    """Yield the checkpoint as a transformers model, loaded from a temporary export.

    The export is removed only afterwards, because the model may have its files memory-mapped. Its
    config.json follows from the run's flags alone, so no imported file reaches transformers.
    """
    architecture = choose_architecture(checkpoint.model, may_be_qwen2=True)
    dtype_name = dtype_name or default_dtype(checkpoint, architecture)
    no_special_tokens = dict.fromkeys(SPECIAL_TOKEN_KEYS)
    config = architecture.config(checkpoint.vocab_size, dtype_name) | no_special_tokens
    with tempfile.TemporaryDirectory(prefix="megasel-sample-") as folder:
        try:
            write_weights(checkpoint, architecture, dtype_name, Path(folder))
            Path(folder, CONFIG_FILE).write_text(json.dumps(config))
        except OSError as error:
            raise UserError(
                f"cannot write the model to {folder}: {error.strerror or error}; set TMPDIR to a "
                "folder with room for its weights"
            ) from None
        # On a GPU, transformers would otherwise download kernels from the hub and run them.
        # Its grouped matmul for experts takes neither float64 nor every width, so they run eagerly.
        model = import_auto_model().from_pretrained(
            folder, dtype="auto", use_kernels=False, experts_implementation="eager"
        )
        try:
            yield model.to("cuda" if torch.cuda.is_available() else "cpu")
        except torch.OutOfMemoryError:
            raise UserError(
                "the model does not fit on the GPU; give --dtype bfloat16, or set "
                "CUDA_VISIBLE_DEVICES= to sample on the CPU"
            ) from None


def _generate(
    model: Any, prompt: list[int], max_new_tokens: int, end_tokens: list[int], flags: SampleConfig
) -> list[int]:
    """Return the tokens that `model` adds to `prompt`, including an end token if it wrote one."""
    sampling: dict[str, float] = {}
    if not flags.is_greedy:
        sampling = {"temperature": flags.temperature, "top_k": flags.top_k, "top_p": flags.top_p}
    model.generation_config = import_hf_package("transformers", _COMMAND).GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=end_tokens or None,
        pad_token_id=end_tokens[0] if end_tokens else None,
        do_sample=not flags.is_greedy,
        **sampling,
    )
    inputs = torch.tensor([prompt], device=model.device)
    torch.manual_seed(flags.seed)
    outputs = model.generate(inputs, attention_mask=torch.ones_like(inputs))
    return outputs[0, len(prompt) :].tolist()
