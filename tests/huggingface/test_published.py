"""The configurations of published models give the flags that a launch script would."""

import json
import math

import pytest
import torch
import transformers

from megasel.config.reading import parse_config
from megasel.huggingface.architectures import choose_architecture
from megasel.huggingface.equivalence import differences
from megasel.huggingface.names import stored_tensors
from megasel.huggingface.pretrained import text_part
from megasel.runspec.command_line import parse_run
from tests.ranks import ROOT, words

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size", "max_position_embeddings", "rope_theta")
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
SWIGLU, UNTIED = " --swiglu ", " --untie-embeddings-and-output-weights "
GEMMA = (
    " --geglu --openai-gelu --qk-layernorm --norm-placement sandwich --norm-epsilon 1e-6 "
    "--kv-channels 256 --rotary-base 1e6 --window-rotary-base 1e4 --window-attn-skip-freq 6 "
)


def config(model_type, *sizes, **settings):
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=False)), **settings}


# The config.json, the parameters, and the flags besides RMSNorm, rope and the sizes.
PUBLISHED = {
    "llama3.1-8b": (
        config("llama", 32, 4096, 14336, 32, 8, 128256, 131072, 500000.0, rms_norm_eps=1e-5)
        | {"rope_scaling": LLAMA3 | {"factor": 8.0}},
        8_030_261_248,
        SWIGLU + UNTIED + "--rotary-base 500000 --use-rope-scaling",
    ),
    "llama3.2-1b": (
        config("llama", 16, 2048, 8192, 32, 8, 128256, 131072, 500000.0, rms_norm_eps=1e-5)
        | {"rope_scaling": LLAMA3 | {"factor": 32.0}, "tie_word_embeddings": True},
        1_235_814_400,
        SWIGLU + "--rotary-base 500000 --use-rope-scaling --rope-scaling-factor 32",
    ),
    "mistral-7b": (
        config("mistral", 32, 4096, 14336, 32, 8, 32000, 32768, 10000.0, rms_norm_eps=1e-5)
        | {"sliding_window": 4096},
        7_241_732_096,
        SWIGLU + UNTIED + "--window-size 4095,0",
    ),
    "qwen2.5-7b": (
        config("qwen2", 28, 3584, 18944, 28, 4, 152064, 131072, 1e6, rms_norm_eps=1e-6)
        | {"sliding_window": 131072, "use_sliding_window": False, "max_window_layers": 28},
        7_615_616_512,
        SWIGLU + UNTIED + "--rotary-base 1e6 --norm-epsilon 1e-6 --add-qkv-bias",
    ),
    "qwen3-8b": (
        config("qwen3", 36, 4096, 12288, 32, 8, 151936, 40960, 1000000, head_dim=128)
        | {"rms_norm_eps": 1e-6, "rope_scaling": None, "sliding_window": None},
        8_190_735_360,
        SWIGLU + UNTIED + "--rotary-base 1e6 --norm-epsilon 1e-6 --qk-layernorm",
    ),
    "olmo2-7b": (
        config("olmo2", 32, 4096, 11008, 32, 32, 100352, 4096, 500000, rms_norm_eps=1e-6),
        7_298_617_344,
        SWIGLU + UNTIED + "--rotary-base 500000 --norm-epsilon 1e-6 --norm-placement post "
        "--qk-layernorm --qk-layernorm-scope projection",
    ),
    "gemma3-1b": (
        config("gemma3_text", 26, 1152, 6912, 4, 1, 262144, 32768, 1000000, head_dim=256)
        | {"sliding_window": 512, "sliding_window_pattern": 6, "rope_local_base_freq": 10000}
        | {"query_pre_attn_scalar": 256, "attn_logit_softcapping": None},
        999_885_952,
        GEMMA + "--window-size 511,0 --embedding-multiplier 33.9411255",
    ),
    # It gives only the keys that differ from transformers' defaults.
    "gemma3-4b": (
        {
            "model_type": "gemma3",
            "text_config": config("gemma3_text", 34, 2560, 10240, sliding_window=1024)
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        },
        3_880_263_168,
        GEMMA + "--window-size 1023,0 --embedding-multiplier 50.5964426 "
        "--rotary-seq-len-interpolation-factor 8",
    ),
    "smollm3-3b": (
        config("smollm3", 36, 2048, 11008, 16, 4, 128256, 65536, 5000000.0, rms_norm_eps=1e-6)
        | {"no_rope_layers": [1, 1, 1, 0] * 9, "tie_word_embeddings": True},
        3_075_098_624,
        SWIGLU + "--rotary-base 5e6 --norm-epsilon 1e-6 --no-rope-freq 4",
    ),
}


# The same for mixtures of experts, without the flags.
PUBLISHED_MIXTURES = {
    "mixtral-8x7b": (
        config("mixtral", 32, 4096, 14336, 32, 8, 32000, 32768, 1e6, num_local_experts=8),
        46_702_792_704,
    ),
    "qwen1.5-moe-a2.7b": (
        config("qwen2_moe", 24, 2048, 5632, 16, 16, 151936, 8192, 1e6, num_experts=60)
        | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
        14_315_784_192,
    ),
    "qwen3-30b-a3b": (
        config("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, 1e6, num_experts=128)
        | {"moe_intermediate_size": 768, "head_dim": 128, "norm_topk_prob": True},
        30_532_122_624,
    ),
    "olmoe-1b-7b": (
        config("olmoe", 16, 2048, 1024, 16, 16, 50304, 4096, 1e4, num_experts=64),
        6_919_161_856,
    ),
}


def imported(values, folder, flags=""):
    (folder / "config.json").write_text(json.dumps(values))
    lengths = "--seq-length 8192 --max-position-embeddings 8192"
    return parse_run(words(f"--init-from-hf {folder} --mock-data {lengths} {flags}"), 1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_flags_and_parameters(tmp_path, name):
    values, parameters, flags = PUBLISHED[name]
    theirs = transformers.AutoConfig.for_model(**json.loads(json.dumps(text_part(values))))
    flags += (
        f" --num-layers {theirs.num_hidden_layers} --hidden-size {theirs.hidden_size} "
        f"--ffn-hidden-size {theirs.intermediate_size} --group-query-attention "
        f"--num-attention-heads {theirs.num_attention_heads} --disable-bias-linear "
        f"--num-query-groups {theirs.num_key_value_heads} --normalization RMSNorm "
        "--position-embedding-type rope"
    )
    run, scripted = imported(values, tmp_path), parse_config(words(flags)).model
    assert not differences(run.model, scripted)
    assert not differences(imported(values, tmp_path, flags).model, scripted)
    family = choose_architecture(scripted, may_be_qwen2=True).family
    assert family.model_type == theirs.model_type
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    tensors = stored_tensors(family.naming, run.model, run.tokenizer.vocab_size)
    assert {t.name: t.shape for t in tensors} == {k: p.shape for k, p in model.named_parameters()}
    assert sum(math.prod(stored.shape) for stored in tensors) == parameters


@pytest.mark.parametrize("name", PUBLISHED_MIXTURES)
def test_family_and_parameters_of_a_mixture(tmp_path, name):
    values, parameters = PUBLISHED_MIXTURES[name]
    run = imported(values, tmp_path)
    family = choose_architecture(run.model, may_be_qwen2=False).family
    assert family.model_type == values["model_type"]
    tensors = stored_tensors(family.naming, run.model, run.tokenizer.vocab_size)
    assert sum(math.prod(stored.shape) for stored in tensors) == parameters


@pytest.mark.parametrize("name", ["llama3.1-8b", "qwen3-8b"])
def test_a_recipe_is_the_published_model(tmp_path, name):
    recipe = parse_config(["--config", str(ROOT / "configs" / f"{name}.toml")], 8)
    published = imported(PUBLISHED[name][0], tmp_path)
    assert not differences(recipe.model, published.model)
    assert recipe.tokenizer.vocab_size == published.tokenizer.vocab_size
    # The control.
    older = parse_config(["--config", str(ROOT / "configs" / "llama-8b.toml")], 8)
    assert differences(older.model, published.model)
