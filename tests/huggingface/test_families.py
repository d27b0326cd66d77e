"""Today's dense models train as in transformers, and come back as they were."""

import json
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
import transformers

from megasel.data.sampling.samples import MockSamples
from megasel.data.tokenizers.base import NullTokenizer
from megasel.huggingface.architectures import restored_architecture
from megasel.huggingface.hub import read_object
from megasel.huggingface.names import stored_tensors
from megasel.huggingface.origin import read_origin
from megasel.huggingface.pretrained import read_pretrained
from megasel.planning.job import trace_model
from megasel.recompute.plan import LayerPlan, Plan
from megasel.runspec.command_line import parse_run
from tests.data.helpers import write_book
from tests.huggingface.models import (
    BATCH,
    FAMILIES,
    LINEAR,
    LLAMA3,
    QUIET,
    VOCAB,
    YARN,
    config_values,
    export,
    first_samples,
    load_model,
    loss_of,
    mean_loss,
    same_bits,
    save_byte_level_tokenizer,
    save_random_model,
    tensors_in,
)
from tests.huggingface.on_ranks import first_gradients, first_losses, train_and_save
from tests.ranks import words
from tests.steps import PP2, SP, TP2, identical

TOLERANCE = 1e-5
# In float32, transformers' own gradients for the Qwen2.5 are 2e-4 off. The others are within 2e-5.
GRADIENT_TOLERANCE = 5e-4
SAMPLES = first_samples(MockSamples(10_000, 24, VOCAB, 0, 0), 4)
# The ops to recompute, of those of a layer.
PLANS = {"none": lambda ops: (), "full": lambda ops: ops[:-1], "selective": lambda ops: ops[-2::-2]}


def flags_for(folder, more=""):
    return f"--init-from-hf {folder} {BATCH} {more}"


@pytest.fixture(scope="module")
def steps(saved):
    """By family, sequence parallelism and plan, at TP 2 x PP 2."""
    cases = {}
    for name, sp in product(FAMILIES, ("", SP)):
        config = parse_run(words(flags_for(saved(name), TP2 + PP2 + sp)), 4)
        graphs = trace_model(config, VOCAB, "cpu")
        for plan in PLANS if sp else ["none"]:
            layers = tuple(LayerPlan.of(PLANS[plan](graph.op_names)) for graph in graphs.layers)
            cases[name, sp, plan] = config, Plan(layers, (2, 2)), graphs.partial_gradients
    return dict(zip(cases, first_gradients(4, list(cases.values())), strict=True))


@cache
def reference(folder):
    model = load_model(folder, torch.float64)
    loss = mean_loss(model, SAMPLES)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def worst_error(step, folder):
    """Of any gradient, in relation to its size."""
    _, gradients = reference(folder)
    pretrained = read_pretrained(read_object(folder / "config.json"), "")
    tensors = stored_tensors(pretrained.family.naming, pretrained.model, VOCAB)
    assert {stored.name for stored in tensors} == gradients.keys()
    assert {stored.weight for stored in tensors} == step.gradients.keys()
    errors = []
    for stored in tensors:
        ours, theirs = step.gradients[stored.weight][stored.rows], gradients[stored.name]
        errors.append(((ours - theirs).norm() / theirs.norm()).item())
    return max(errors)


@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradients_are_those_of_transformers(steps, saved, name):
    for sp in ("", SP):
        step, folder = steps[name, sp, "none"], saved(name)
        assert step.losses == pytest.approx([reference(folder)[0]], abs=TOLERANCE), sp
        assert worst_error(step, folder) < GRADIENT_TOLERANCE, sp


@pytest.mark.parametrize("name", FAMILIES)
def test_plans_change_no_bit(steps, name):
    unplanned = steps[name, SP, "none"]
    for plan in ("full", "selective"):
        assert identical(steps[name, SP, plan], unplanned), plan
        assert steps[name, SP, plan].activation_bytes < unplanned.activation_bytes
    # The control: another order of the same sums.
    assert not identical(steps[name, "", "none"], unplanned)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama3.1", {"rope_scaling": LLAMA3 | {"high_freq_factor": 3.5}}),
        ("mistral-windowed", {"sliding_window": 8}),
        ("qwen2.5", {"rope_scaling": YARN | {"attention_factor": 1.1}}),
        ("qwen2.5", {"max_window_layers": 2}),
        ("qwen3", {"rms_norm_eps": 2e-2}),
        ("olmo2", {"rms_norm_eps": 2e-2}),
        ("gemma3", {"query_pre_attn_scalar": 21}),
        ("gemma3", {"rope_local_base_freq": 21.0}),
        ("gemma3", {"hidden_activation": "gelu"}),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 0]}),
    ],
)
def test_the_comparison_notices_one_setting(steps, tmp_path, name, changes):
    other = save_random_model(name, tmp_path, changes=changes)
    assert worst_error(steps[name, SP, "none"], other) > 2 * GRADIENT_TOLERANCE


def test_the_pad_token_gives_its_input_embedding_no_gradient(saved, tmp_path):
    """With tied and untied heads, and the row on either tensor-parallel rank."""
    inputs = SAMPLES[:, :-1]
    cases = {
        "llama3.1": inputs.max().item(),
        "qwen3": inputs.min().item(),
        "gemma3": inputs[0, 0].item(),
    }
    folders, runs = [], []
    for name, pad in cases.items():
        folders.append(save_random_model(name, tmp_path / name, changes={"pad_token_id": pad}))
        flags = flags_for(folders[-1], TP2 + SP + "--make-vocab-size-divisible-by 8")
        config = parse_run(words(flags), 2)
        graphs = trace_model(config, VOCAB, "cpu")
        runs.append((config, Plan((LayerPlan.of(()),) * 4, (4,)), graphs.partial_gradients))
    for name, folder, step in zip(cases, folders, first_gradients(2, runs), strict=True):
        assert worst_error(step, folder) < GRADIENT_TOLERANCE, name
        # The control: the same weights without a pad token.
        assert worst_error(step, saved(name)) > 2 * GRADIENT_TOLERANCE, name


def test_rarer_settings_mean_what_they_mean_to_transformers(tmp_path):
    windows = ["full_attention", "sliding_attention"] * 2
    cases = [
        ("llama3.1", {"hidden_act": "gelu"}, ""),
        *(
            (name, {"attention_bias": True}, "")
            for name in ("llama3.1", "qwen3", "olmo2", "gemma3")
        ),
        ("llama3.1", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, ""),
        ("llama3.1", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, ""),
        ("llama3.1", {"num_key_value_heads": None, "head_dim": None, "torch_dtype": None}, ""),
        ("llama3.1", {"original_max_position_embeddings": 16}, ""),
        ("mistral-windowed", {"layer_types": windows, "head_dim": 8}, ""),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.5, "truncate": False}}, ""),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_slow": 0.1}}, ""),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}, ""),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 3.0, "factor": None}}, ""),
        ("gemma3", {"rope_scaling": YARN | {"truncate": False}}, "--apply-layernorm-1p false"),
        ("smollm3", {"attention_bias": True, "mlp_bias": True}, "--no-rope-freq 3"),
    ]
    folders = [tmp_path / str(index) for index in range(len(cases))]
    for folder, (name, changes, _) in zip(folders, cases, strict=True):
        save_random_model(name, folder, changes=changes)
        (folder / "config.json").write_text(json.dumps(config_values(name, **changes)))
    losses = first_losses(
        1, [flags_for(f, case[2]) for f, case in zip(folders, cases, strict=True)]
    )
    expected = [loss_of(load_model(folder), SAMPLES) for folder in folders]
    assert losses == pytest.approx(expected, abs=TOLERANCE)


def settings_of(folder):
    return transformers.AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": ""}


def test_import_then_export_returns_the_same_model(copied, tmp_path):
    sources = [copied(name, name) for name in FAMILIES]
    for source in sources:
        kind = "Qwen2Tokenizer" if "qwen" in source.name else "PreTrainedTokenizerFast"
        save_byte_level_tokenizer(source, 90, tokenizer_class=kind, eos_token="<|endoftext|>")
    train_and_save(1, {tmp_path / f"{s.name}-run": flags_for(s, "--lr 0") for s in sources})
    for source in sources:
        output = tmp_path / f"{source.name}-exported"
        assert export(tmp_path / f"{source.name}-run", output) == 0
        assert settings_of(output) == settings_of(source)
        assert same_bits(tensors_in(output), tensors_in(source))
        pair = (output, source)
        assert torch.equal(*(load_model(folder)(SAMPLES).logits for folder in pair))
        ours, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in pair)
        assert ours("The 12 rivers, it's said.") == theirs("The 12 rivers, it's said.")


LONGER = "--max-position-embeddings 96 "
# The model, the flags, and what its rope_parameters become.
EXTENSIONS = [
    ("llama3.1", "--rotary-base 500 --rope-scaling-factor 32", {"rope_theta": 500, "factor": 32}),
    ("llama3.1", "--rotary-seq-len-interpolation-factor 3", LINEAR | {"rope_theta": 50}),
    (
        "qwen3",
        LONGER + "--position-embedding-type yarn --rotary-scaling-factor 2",
        YARN | {"factor": 2, "original_max_position_embeddings": 48, "rope_theta": 50},
    ),
    ("olmo2", LONGER + "--use-rope-scaling", {"rope_type": "llama3", "factor": 8}),
    # Without its own original length, this YaRN would take the new one.
    ("qwen2.5", LONGER, {"original_max_position_embeddings": 48}),
    (
        "gemma3",
        "--rotary-base 70 --window-rotary-base 30",
        {
            "full_attention": LINEAR | {"rope_theta": 70},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30},
        },
    ),
]


def test_flags_extend_the_context_and_the_export_says_so(copied):
    cases = []
    for (name, flags, rope), is_published in product(EXTENSIONS, (True, False)):
        folder = copied(name, str(len(cases)))
        changes = {"rope_scaling": {"type": "yarn", "factor": 4.0}} if name == "qwen2.5" else {}
        if is_published or changes:
            (folder / "config.json").write_text(json.dumps(config_values(name, **changes)))
        cases.append((folder, flags_for(folder, flags), rope))
    losses = first_losses(1, [flags for _, flags, _ in cases])
    for (folder, flags, rope), loss in zip(cases, losses, strict=True):
        origin = {"config": read_object(folder / "config.json") | {"note": "mine"}}
        restored = restored_architecture(origin, parse_run(words(flags), 1).model, True)
        (folder / "config.json").write_text(json.dumps(restored.config(VOCAB, "float32")))
        model = load_model(folder)
        assert loss_of(model, SAMPLES) == pytest.approx(loss, abs=TOLERANCE), flags
        assert {key: model.config.rope_parameters[key] for key in rope} == rope
        assert model.config.max_position_embeddings == (96 if LONGER in flags else 48)
        assert model.config.note == "mine"


def test_a_run_that_went_past_a_window_without_it_exports_without_it(saved, tmp_path):
    model = parse_run(["--init-from-hf", str(saved("mistral")), "--mock-data"], 1).model
    origin = {"config": read_object(saved("mistral") / "config.json")}
    for positions, expected in ((24, (24, 48)), (16, (24, 16)), (25, (None, 25))):
        run = replace(model, seq_length=16, max_position_embeddings=positions, window_size=None)
        settings = restored_architecture(origin, run, True).settings
        assert (settings["sliding_window"], settings["max_position_embeddings"]) == expected


def test_the_text_part_of_a_gemma_that_reads_images(saved, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 4}
    vision |= {"num_attention_heads": 1, "image_size": 8}
    config = transformers.AutoConfig.for_model(
        "gemma3", text_config=config_values("gemma3"), vision_config=vision, mm_tokens_per_image=4
    )
    whole, text = transformers.AutoModelForCausalLM.from_config(config), load_model(saved("gemma3"))
    whole.model.language_model.load_state_dict(text.model.state_dict())
    published, renamed, output = (tmp_path / name for name in ("published", "renamed", "exported"))
    whole.save_pretrained(published)
    whole.save_pretrained(renamed, save_original_format=False)
    assert "language_model.model.norm.weight" in tensors_in(published)
    assert "model.language_model.norm.weight" in tensors_in(renamed)
    expected = loss_of(whole, SAMPLES)
    losses = first_losses(1, [flags_for(published), flags_for(renamed)])
    assert losses == pytest.approx([expected] * 2, abs=TOLERANCE)
    train_and_save(1, {tmp_path / "run": flags_for(published, "--lr 0")})
    assert export(tmp_path / "run", output) == 0
    assert type(load_model(output)) is type(text)
    assert loss_of(load_model(output), SAMPLES) == expected
    warnings = []
    read_origin(parse_run(words(flags_for(published)), 1), NullTokenizer(VOCAB), warnings.append)
    assert ["will not read images" in warning for warning in warnings] == [True]


def test_gemmas_image_token_needs_no_embedding(copied, tmp_path):
    folder, book = copied("gemma3"), write_book(tmp_path / "book.txt")
    tokenizer = save_byte_level_tokenizer(folder, 90, tokenizer_class="PreTrainedTokenizerFast")
    tokenizer.add_tokens([f"<unused{number}>" for number in range(VOCAB - 90)])
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert tokenizer.token_to_id("<image_soft_token>") == VOCAB
    flags = f"--init-from-hf {folder} --data-path {book} --seq-length 24 --lr 0 {QUIET}"
    train_and_save(1, {tmp_path / "run": flags})
    assert export(tmp_path / "run", tmp_path / "exported") == 0
    assert same_bits(tensors_in(tmp_path / "exported"), tensors_in(folder))
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")) == VOCAB + 1
