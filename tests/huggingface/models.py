"""Tiny random transformers models, and the loss that transformers gives for megasel's batches."""

import copy
import io
import json
from pydoc_data.topics import topics

import safetensors.torch
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from sentencepiece import SentencePieceTrainer

from megasel.cli.main import main
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from tests.data.helpers import sentences
from tests.ranks import words

transformers.logging.disable_progress_bar()

# The vocabulary divides by nothing, so every layout pads it.
VOCAB = 101
_LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 48,
}
_GPT2 = {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 48}
_GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2-untied": (
        "gpt2",
        _GPT2
        | {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 24}
        | {"layer_norm_epsilon": 1e-2},
    ),
    "llama": ("llama", _LLAMA | {"rope_theta": 500.0, "rms_norm_eps": 1e-2}),
    "llama-biased": (
        "llama",
        _LLAMA
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        | {"head_dim": 12, "num_key_value_heads": 4},
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 24}),
    "qwen2": ("qwen2", _LLAMA | {"tie_word_embeddings": True}),
}
# At this base and length, each rule slows some of a head's frequencies and leaves others.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 3.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}
LINEAR = {"rope_type": "linear", "factor": 3.0}
_MIXED = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
_TODAY = _LLAMA | {"rope_theta": 50.0, "rms_norm_eps": 1e-2, "pad_token_id": None}
_TODAY |= {"bos_token_id": 0, "eos_token_id": 0}
# Their windows are shorter than a sample.
FAMILIES = {
    "llama3.1": ("llama", _TODAY | {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "mistral-windowed": ("mistral", _TODAY | {"sliding_window": 7}),
    "qwen2.5": (
        "qwen2",
        _TODAY
        | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
        | {"rope_scaling": YARN},
    ),
    "qwen3": ("qwen3", _TODAY | {"head_dim": 12}),
    "olmo2": ("olmo2", _TODAY),
    "gemma3": (
        "gemma3_text",
        _TODAY
        | {"head_dim": 12, "num_key_value_heads": 1, "query_pre_attn_scalar": 20}
        | {"sliding_window": 5, "sliding_window_pattern": 3}
        | {"rope_scaling": LINEAR, "rope_local_base_freq": 20.0},
    ),
    "smollm3": (
        "smollm3",
        _TODAY
        | {"no_rope_layers": [1, 1, 0, 1], "layer_types": _MIXED}
        | {"use_sliding_window": True, "sliding_window": 6},
    ),
}
_QWEN_EXPERTS = _TODAY | {"num_experts": 6, "moe_intermediate_size": 12, "num_experts_per_tok": 3}
MIXTURES = {
    "mixtral": ("mixtral", _TODAY | {"num_local_experts": 4, "sliding_window": 7}),
    # Only its last layer has experts, so a first pipeline stage has none.
    "qwen2_moe": (
        "qwen2_moe",
        _QWEN_EXPERTS
        | {"decoder_sparse_step": 2, "mlp_only_layers": [1], "shared_expert_intermediate_size": 20}
        | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 12},
    ),
    "olmoe": ("olmoe", _TODAY | {"num_experts": 4, "num_experts_per_tok": 2}),
}
# Prose and indented code.
PARAGRAPHS = [text for topic in sorted(topics)[:30] for text in topics[topic].split("\n\n")]
QUIET = "--hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --distributed-backend gloo "
BATCH = "--seq-length 24 --micro-batch-size 2 --global-batch-size 4 --mock-data " + QUIET


def config_values(name, **changes):
    model_type, settings = (MODELS | FAMILIES | MIXTURES)[name]
    return copy.deepcopy({"model_type": model_type, **settings, **changes})


def save_random_model(name, folder, dtype=torch.float32, changes=None, **options):
    """No weight is 0 or 1, so one that is left out or misplaced moves the loss."""
    config = transformers.AutoConfig.for_model(**config_values(name, **changes or {}))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    for module in model.modules():
        if "Norm" in type(module).__name__:
            module.weight.data += 1
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def load_model(folder, dtype=torch.float32):
    """It fails if transformers has to make up a weight, or has no use for one."""
    # The default for experts, a grouped matmul, has no float64.
    experts = "eager" if dtype == torch.float64 else None
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, experts_implementation=experts
    )
    assert not any(report.values()), report
    return model


def mean_loss(model, samples):
    """`samples` is [sample, length + 1]."""
    logits = model(samples[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1).double(), samples[:, 1:].flatten())


@torch.no_grad()
def loss_of(model, samples):
    return mean_loss(model, samples).item()


def first_samples(samples, count):
    return torch.stack([torch.tensor(samples[i], dtype=torch.long) for i in range(count)])


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}


def same_bits(one, other):
    """Unlike torch.equal, this tells types and signed zeros apart."""
    return one.keys() == other.keys() and all(
        (one[k].dtype, one[k].shape) == (other[k].dtype, other[k].shape)
        and torch.equal(one[k].view(torch.uint8), other[k].view(torch.uint8))
        for k in one
    )


def edit_json(path, without=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: values[key] for key in values if key not in without}))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    safetensors.torch.save_file(edit(tensors), path, {"format": "pt"})


def save_byte_level_tokenizer(folder, vocab_size=VOCAB, **settings):
    """GPT-2's kind, with an alphabet small enough for the tiny models."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=["<|endoftext|>", "<|end|>"], show_progress=False
    )
    tokenizer.train_from_iterator([f"{text}\n\n" for text in sentences(200)], trainer)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def train_pieces(**options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(PARAGRAPHS[:300]),
        model_writer=model,
        vocab_size=600,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return SentencePieceTokenizer(model.getvalue())


def export(checkpoint, output, flags=""):
    """The command's exit status."""
    return main(["export", "--load", str(checkpoint), "--output", str(output), *words(flags)])
