"""Mixtures of experts train as in transformers, and come back as they were."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers

from megasel.checkpoint import reader
from megasel.checkpoint.reader import open_checkpoint
from megasel.cli.main import main
from megasel.data.tokenizers.base import NullTokenizer
from megasel.errors import UserError
from megasel.huggingface import weight_files
from megasel.huggingface.hub import read_object
from megasel.huggingface.load import load_pretrained
from megasel.huggingface.origin import read_origin
from megasel.parallel.layout import Layout, Weight
from megasel.planning.job import trace_model
from megasel.recompute.plan import LayerPlan, Plan
from megasel.runspec.command_line import parse_run
from tests.checkpoint.runs import MOCK, train
from tests.data.helpers import write_book
from tests.experts.models import EP2
from tests.huggingface.models import (
    MIXTURES,
    QUIET,
    VOCAB,
    config_values,
    edit_tensors,
    export,
    load_model,
    loss_of,
    mean_loss,
    same_bits,
    save_random_model,
    tensors_in,
)
from tests.huggingface.on_ranks import first_gradients, first_losses, train_and_save
from tests.huggingface.test_export import MOE, QK_NORM, SIGMOID
from tests.huggingface.test_families import (
    GRADIENT_TOLERANCE,
    SAMPLES,
    TOLERANCE,
    flags_for,
    settings_of,
)
from tests.huggingface.test_sample import likeliest
from tests.ranks import words
from tests.steps import PP2, SHARDED, SP, TP2, identical

PIPELINED, SLICED = EP2 + PP2, EP2 + TP2 + SP
NAMES_BY_LAYOUT = {PIPELINED: list(MIXTURES), SLICED: ["qwen2_moe", "olmoe"]}
CASES = [(name, layout) for layout, names in NAMES_BY_LAYOUT.items() for name in names]
FC1 = "model.layers.1.mlp.experts.gate_up_proj"


def config_for(folder, flags="", ranks=1):
    return parse_run(words(flags_for(folder, flags)), ranks)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    """By name, the models of `saved` with the tensors that transformers has in memory."""
    root = tmp_path_factory.mktemp("fused")
    return {n: save_random_model(n, root / n, save_original_format=False) for n in MIXTURES}


@pytest.fixture(scope="module")
def steps(saved, fused):
    """By folder and layout, on four ranks."""
    results = {}
    for layout, names in NAMES_BY_LAYOUT.items():
        cases = {}
        plan = Plan((LayerPlan(),) * 4, (2, 2) if layout == PIPELINED else (4,))
        for name in names:
            graphs = trace_model(config_for(saved(name), layout, 4), VOCAB, "cpu")
            for folder in saved(name), fused[name]:
                config = config_for(folder, layout, 4)
                cases[folder, layout] = config, plan, graphs.partial_gradients
        results |= zip(cases, first_gradients(4, list(cases.values())), strict=True)
    return results


@cache
def reference(folder):
    """transformers' loss, and its gradients in megasel's form, found without megasel's tables."""
    model = load_model(folder, torch.float64)
    loss = mean_loss(model, SAMPLES)
    loss.backward()
    theirs = {name.removeprefix("model."): each.grad for name, each in model.named_parameters()}
    ours = {
        "words.weight": theirs.pop("embed_tokens.weight"),
        "final_norm.weight": theirs.pop("norm.weight"),
        "output.weight": theirs.pop("lm_head.weight"),
    }
    for layer in (f"layers.{index}." for index in range(4)):
        mlp = "mlp.shared_expert" if layer + "mlp.gate.weight" in theirs else "mlp"
        for name, parts in {
            "attn_norm.weight": ["input_layernorm.weight"],
            "qkv.weight": [f"self_attn.{each}_proj.weight" for each in "qkv"],
            "qkv.bias": [f"self_attn.{each}_proj.bias" for each in "qkv"],
            "qk_norm.query_norm.weight": ["self_attn.q_norm.weight"],
            "qk_norm.key_norm.weight": ["self_attn.k_norm.weight"],
            "proj.weight": ["self_attn.o_proj.weight"],
            "mlp_norm.weight": ["post_attention_layernorm.weight"],
            "fc1.weight": [f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight"],
            "fc2.weight": [f"{mlp}.down_proj.weight"],
            "shared_gate.weight": ["mlp.shared_expert_gate.weight"],
            "router.weight": ["mlp.gate.weight"],
        }.items():
            if layer + parts[0] in theirs:
                ours[layer + name] = torch.cat([theirs.pop(layer + part) for part in parts])
        if layer + "router.weight" in ours:
            experts = layer + "mlp.experts."
            ours[layer + "experts.fc1"] = theirs.pop(experts + "gate_up_proj").flatten(0, 1)
            ours[layer + "experts.fc2"] = theirs.pop(experts + "down_proj").mT.flatten(0, 1)
    assert not theirs
    return loss.item(), ours


def worst_error(step, folder):
    """Of any gradient, in relation to its size."""
    _, gradients = reference(folder)
    assert gradients.keys() == step.gradients.keys()
    return max(((step.gradients[k] - v).norm() / v.norm()).item() for k, v in gradients.items())


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_loss_and_gradients_are_those_of_transformers(steps, saved, name, layout):
    folder = saved(name)
    step = steps[folder, layout]
    assert step.losses == pytest.approx([reference(folder)[0]], abs=TOLERANCE)
    assert worst_error(step, folder) < GRADIENT_TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {"num_experts_per_tok": 3}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("olmoe", {"clip_qkv": 3.0}),
    ],
)
def test_the_comparison_notices_one_setting(steps, saved, tmp_path, name, changes):
    other = save_random_model(name, tmp_path, changes=changes)
    assert worst_error(steps[saved(name), PIPELINED], other) > 2 * GRADIENT_TOLERANCE


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_fused_experts_are_the_same_model(steps, saved, fused, name, layout):
    fused_name = "model.layers.3.mlp.experts.gate_up_proj"
    assert fused_name in tensors_in(fused[name]).keys() - tensors_in(saved(name)).keys()
    assert identical(steps[fused[name], layout], steps[saved(name), layout])


def test_rarer_settings_mean_what_they_mean_to_transformers(tmp_path):
    cases = [
        ("mixtral", {"head_dim": 12, "hidden_act": "gelu", "tie_word_embeddings": True}),
        ("qwen2_moe", {"qkv_bias": False, "norm_topk_prob": True, "use_sliding_window": False}),
        ("qwen2_moe", {"mlp_only_layers": [1, 3]}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "attention_bias": True}),
        ("qwen3_moe", {"sliding_window": 5, "decoder_sparse_step": 3, "mlp_only_layers": None}),
        ("olmoe", {"norm_topk_prob": True, "attention_bias": True, "clip_qkv": None}),
    ]
    folders = [tmp_path / str(index) for index in range(len(cases))]
    for folder, (name, changes) in zip(folders, cases, strict=True):
        save_random_model(name, folder, changes=changes)
        (folder / "config.json").write_text(json.dumps(config_values(name, **changes)))
    expected = [loss_of(load_model(folder), SAMPLES) for folder in folders]
    assert first_losses(1, map(flags_for, folders)) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_rank_reads_only_its_rows_and_one_expert_at_a_time(saved, fused, monkeypatch, is_fused):
    read, sizes = weight_files._read_from_safetensors, []

    def counted(*args):
        values = read(*args)
        sizes.append(values.numel())
        return values

    monkeypatch.setattr(weight_files, "_read_from_safetensors", counted)
    folder = fused["olmoe"] if is_fused else saved("olmoe")
    # The second half of the gate's and of the up projection's rows, of the last two experts.
    spans = tuple((start, 20) for start in range(180, 320, 40))
    weight = Weight("layers.1.experts.fc1", torch.empty(80, 32), Layout((320, 32), 0, spans))
    load_pretrained([weight], str(folder), config_for(folder).model, VOCAB)
    assert sizes == [20 * 32] * 4
    expected = tensors_in(fused["olmoe"])[FC1].view(4, 2, 40, 32)[2:, :, 20:]
    assert torch.equal(weight.local, expected.reshape(80, 32))


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        (lambda fc1: {FC1: fc1[:3]}, f"holds {FC1}, for which"),
        (lambda fc1: {FC1: fc1.mT.contiguous()}, r"0:16\] as \[16, 80\] instead of \[40, 32\]"),
        (lambda fc1: {FC1: fc1.to(torch.int8)}, "not quantized"),
        (lambda fc1: {FC1.replace("gate_", "0.") + ".weight": fc1[0, 40:].clone()}, "twice"),
    ],
)
def test_fused_experts_that_do_not_fit_are_named(fused, tmp_path, changed, named):
    folder = shutil.copytree(fused["olmoe"], tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors | changed(tensors[FC1]))
    with pytest.raises(UserError, match=named):
        load_pretrained([], str(folder), config_for(folder).model, VOCAB)


@pytest.fixture(scope="module")
def runs(saved, fused, tmp_path_factory):
    """By name, a checkpoint from four ranks that has the imported weights."""
    root = tmp_path_factory.mktemp("runs")
    flags = {
        "mixtral": flags_for(fused["mixtral"], SLICED),
        "qwen2_moe": flags_for(saved("qwen2_moe"), PIPELINED),
        "qwen3_moe": flags_for(saved("qwen3_moe"), EP2 + SHARDED + "--micro-batch-size 1"),
        "olmoe": flags_for(saved("olmoe"), PIPELINED),
    }
    train_and_save(4, {root / name: f"{flags[name]} --lr 0" for name in MIXTURES})
    return {name: root / name for name in MIXTURES}


@pytest.mark.parametrize("name", MIXTURES)
def test_import_then_export_returns_the_model_as_on_the_hub(runs, saved, tmp_path, name):
    assert export(runs[name], tmp_path, "--max-shard-size 50KB") == 0
    assert settings_of(tmp_path) == settings_of(saved(name))
    assert same_bits(tensors_in(tmp_path), tensors_in(saved(name)))
    assert torch.equal(*(load_model(each)(SAMPLES).logits for each in (tmp_path, saved(name))))
    # This is the key that transformers 4 reads.
    key = "num_local_experts" if name == "mixtral" else "num_experts"
    assert read_object(tmp_path / "config.json")[key] == config_values(name)[key]


def test_an_export_reads_one_matrix_of_one_expert_at_a_time(runs, tmp_path, monkeypatch):
    read, shapes = reader.read_blocks, []

    def counted(folder, metadata, blocks):
        shapes.extend(block.tensor.shape for block in blocks if ".experts." in block.key)
        read(folder, metadata, blocks)

    monkeypatch.setattr(reader, "read_blocks", counted)
    assert export(runs["olmoe"], tmp_path) == 0
    assert shapes == [(40, 32)] * (4 * 4 * 3)


@pytest.mark.parametrize("name", MIXTURES)
def test_a_sample_is_what_the_imported_model_writes(runs, saved, capsys, name):
    flags = f"--load {runs[name]} --temperature 0 --max-new-tokens 6"
    capsys.readouterr()
    assert main(["sample", "--prompt", "8 41 9", *words(flags)]) == 0
    expected = likeliest(load_model(saved(name)), [8, 41, 9], 6)
    assert capsys.readouterr().out.split() == [str(token) for token in expected]


def test_a_model_from_scratch_keeps_its_tokenizer_and_samples_at_any_width(tmp_path, capsys):
    run, output, text = tmp_path / "run", tmp_path / "model", "the café keeps 12 things"
    train(
        f"{MOE} {QK_NORM} {QUIET} --moe-ffn-hidden-size 7 --num-layers 1 --hidden-size 16 "
        f"--seq-length 24 --data-path {write_book(tmp_path / 'book.txt')} --vocab-size 300 "
        f"--train-iters 1 --save {run}"
    )
    assert export(run, output) == 0
    own = open_checkpoint(run, pytest.fail).tokenizer()
    assert transformers.AutoTokenizer.from_pretrained(output)(text).input_ids == own.encode(text)
    capsys.readouterr()
    assert main(["sample", "--load", str(run), "--prompt", text, "--max-new-tokens", "3"]) == 0
    assert capsys.readouterr().out.startswith(text)


def test_a_model_that_fits_no_family_is_told_so_at_the_start_and_refused(tmp_path, capsys):
    run = tmp_path / "run"
    flags = f"{MOCK} {MOE} {SIGMOID} --moe-router-enable-expert-bias --train-iters 1 --save {run}"
    flags += " --lr-warmup-iters 0"
    blamed = "in place of --moe-router-enable-expert-bias"
    assert blamed in train(flags).output
    assert export(run, tmp_path / "model") != 0
    assert blamed in capsys.readouterr().err


def test_no_balancing_loss_comes_unasked_and_the_warning_gives_the_coefficient(tmp_path):
    """With one layer of experts, the two losses are the same up to their coefficients."""
    changes = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    folder = save_random_model("qwen2_moe", tmp_path, changes=changes)
    advised = "--moe-aux-loss-coeff 1.5"
    configs = [config_for(folder, f"--micro-batch-size 4 {flags}") for flags in ("", advised)]
    warnings = []
    for config in configs:
        read_origin(config, NullTokenizer(VOCAB), warnings.append)
    assert [warning.endswith(advised) for warning in warnings] == [True]

    plan = Plan((LayerPlan(),) * 4, (4,))
    plain, balanced = first_gradients(1, [(config, plan, ()) for config in configs])
    assert worst_error(plain, folder) < GRADIENT_TOLERANCE
    model = load_model(folder, torch.float64)
    (0.5 * model(SAMPLES[:, :-1]).aux_loss).backward()
    theirs, name = model.model.layers[3].mlp.gate.weight.grad, "layers.3.router.weight"
    ours = balanced.gradients[name] - plain.gradients[name]
    assert (ours - theirs).norm() < GRADIENT_TOLERANCE * theirs.norm()
