"""Continuing a text: transformers generates from a temporary export of the weights.

The run's own tokenizer reads and writes the text, so the ids are those of training.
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
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import require
from megasel.errors import UserError
from megasel.huggingface.architectures import choose_architecture
from megasel.huggingface.description import evaluated_dtype, stop_tokens
from megasel.huggingface.export import chosen_tokenizer, write_weights
from megasel.huggingface.generation import SPECIAL_IDS
from megasel.huggingface.hub import CONFIG_FILE

COMMAND = "megasel sample"


def model_loader() -> Any:
    """transformers' `AutoModelForCausalLM`. The first call takes seconds, for its imports."""
    transformers = require("transformers", COMMAND)
    # Every model needs this module, which transformers would import only when it loads one.
    require("transformers.modeling_utils", COMMAND)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM


def continue_prompt(config: SampleConfig, say: Callable[[str], None]) -> str:
    """The prompt, and what the model writes after it."""
    checkpoint = open_checkpoint(config.load, say)
    tokenizer = chosen_tokenizer(config.tokenizer_model, checkpoint)
    prompt, context = _encode(config.prompt, tokenizer), checkpoint.model.max_positions
    if len(prompt) >= context:
        raise UserError(
            f"--prompt has {len(prompt)} tokens, and the model's context holds {context}; "
            "shorten it, so that there is room to continue"
        )
    if (highest := max(prompt)) >= checkpoint.vocab_size:
        raise UserError(
            f"--prompt holds {tokenizer.decode([highest])!r}, a token for which the model has no "
            "embedding; take it out"
        )
    ends = stop_tokens(checkpoint, tokenizer)
    length = min(config.max_new_tokens, context - len(prompt))
    with _exported(checkpoint, config.dtype) as model:
        say(f"sampling from {checkpoint.path}")
        new = _generate(model, prompt, length, ends, config)
    if new[-1] in ends:
        new.pop()
        say(f"the model ended the document after {len(new)} tokens")
    elif length < config.max_new_tokens:
        say(f"stopped after {length} tokens, where the model's context of {context} ends")
    # Decoded alone, the first new token could lose its space.
    return config.prompt + tokenizer.decode(prompt + new)[len(tokenizer.decode(prompt)) :]


def _encode(text: str, tokenizer: Tokenizer) -> list[int]:
    if refusal := tokenizer.refusal([text]):
        raise UserError(
            f"the run had only token ids, and {refusal}; give --prompt as ids with spaces between "
            "them, or give the --tokenizer-model that wrote the run's data"
        )
    if not (tokens := tokenizer.encode(text)):
        raise UserError("the run's tokenizer finds no token in --prompt; give some text")
    return [*tokenizer.prefix, *tokens]


@contextmanager
def _exported(checkpoint: Checkpoint, dtype_name: str | None) -> Iterator[Any]:
    """The transformers model. It may map its files, so they stay while it is used.

    Its settings follow from the run's flags alone, so no imported file reaches transformers.
    """
    architecture = choose_architecture(checkpoint.model, may_be_qwen2=True)
    dtype_name = dtype_name or evaluated_dtype(checkpoint, architecture)
    settings = architecture.config(checkpoint.vocab_size, dtype_name) | dict.fromkeys(SPECIAL_IDS)
    with tempfile.TemporaryDirectory(prefix="megasel-sample-") as folder:
        try:
            write_weights(checkpoint, architecture, dtype_name, Path(folder))
            Path(folder, CONFIG_FILE).write_text(json.dumps(settings))
        except OSError as error:
            raise UserError(
                f"cannot write the model to {folder}: {error.strerror or error}; set TMPDIR to a "
                "folder with room for its weights"
            ) from None
        # On a GPU, transformers would otherwise download kernels from the hub and run them.
        model = model_loader().from_pretrained(folder, dtype="auto", use_kernels=False)
        try:
            yield model.to("cuda" if torch.cuda.is_available() else "cpu")
        except torch.OutOfMemoryError:
            raise UserError(
                "the model does not fit on the GPU; give --dtype bfloat16, or set "
                "CUDA_VISIBLE_DEVICES= to sample on the CPU"
            ) from None


def _generate(
    model: Any, prompt: list[int], length: int, ends: list[int], config: SampleConfig
) -> list[int]:
    drawing = {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
    model.generation_config = require("transformers", COMMAND).GenerationConfig(
        max_new_tokens=length,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else None,
        do_sample=not config.is_greedy,
        **({} if config.is_greedy else drawing),
    )
    tokens = torch.tensor([prompt], device=model.device)
    torch.manual_seed(config.seed)
    return model.generate(tokens, attention_mask=torch.ones_like(tokens))[0, len(prompt) :].tolist()
