"""--init-from-hf gives the loss that transformers gives, in any layout, or says why not."""

import json
import os
from contextlib import closing
from functools import cache
from unittest.mock import patch

import pytest
import torch

from megasel.data.sampling.samples import MockSamples
from megasel.device.memory import MemoryMeter
from megasel.errors import UserError
from megasel.huggingface.load import load_pretrained
from megasel.parallel.group import Group
from megasel.parallel.layout import Layout, Weight
from megasel.runspec.command_line import parse_run
from tests.data.helpers import write_book
from tests.huggingface.models import (
    BATCH,
    MODELS,
    VOCAB,
    edit_json,
    edit_tensors,
    first_samples,
    load_model,
    loss_of,
    save_byte_level_tokenizer,
    save_random_model,
    tensors_in,
)
from tests.huggingface.on_ranks import first_losses
from tests.ranks import pretrain
from tests.steps import INTERLEAVED, PP2, SHARDED, SP, TP2, UNFUSED

TOLERANCE = 1e-5
LAYOUTS = {
    1: ["", UNFUSED + "--apply-layernorm-1p"],
    2: [TP2, PP2],
    4: [TP2 + SP + SHARDED, INTERLEAVED + SHARDED],
}


@cache
def expected_loss(folder):
    return loss_of(load_model(folder), first_samples(MockSamples(10_000, 24, VOCAB, 0, 0), 4))


def flags_for(folder, layout=""):
    return f"--init-from-hf {folder} {BATCH} {layout}"


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_loss_is_that_of_transformers(saved, ranks):
    cases = [(saved(name), layout) for name in MODELS for layout in LAYOUTS[ranks]]
    losses = first_losses(ranks, [flags_for(*case) for case in cases])
    for (folder, layout), loss in zip(cases, losses, strict=True):
        assert loss == pytest.approx(expected_loss(folder), abs=TOLERANCE), (folder.name, layout)


def test_the_comparison_notices_small_mistakes(saved, copied):
    def swap_keys_and_values(tensors):
        k, v = (f"model.layers.3.self_attn.{letter}_proj.bias" for letter in "kv")
        return tensors | {k: tensors[v], v: tensors[k]}

    swapped, turned, exact = copied("qwen2"), copied("llama", "turned"), copied("gpt2", "exact")
    edit_tensors(swapped, swap_keys_and_values)
    edit_json(turned / "config.json", rope_parameters={"rope_theta": 600})
    edit_json(exact / "config.json", activation_function="gelu")
    losses = first_losses(1, [flags_for(folder) for folder in (swapped, turned, exact)])
    for loss, name in zip(losses, ("qwen2", "llama", "gpt2"), strict=True):
        assert loss != pytest.approx(expected_loss(saved(name)), abs=TOLERANCE), name


def test_files_as_other_versions_saved_them(saved, copied):
    def as_first_published(tensors):
        bare = {name.removeprefix("transformer."): value for name, value in tensors.items()}
        return bare | {"h.0.attn.bias": torch.ones(1, 1, 48, 48, dtype=torch.bool)}

    words = "model.embed_tokens.weight"
    edits = [
        ("gpt2", as_first_published),
        ("qwen2", lambda t: t | {"lm_head.weight": t[words].clone()}),
        ("qwen2", lambda t: {"lm_head.weight" if k == words else k: v for k, v in t.items()}),
        ("mistral", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}),
        ("qwen2", lambda t: {name.removeprefix("model."): value for name, value in t.items()}),
        ("qwen2", lambda t: t | {"v_head.summary.weight": torch.ones(1, 32)}),
        ("qwen2", lambda t: t | {"model.layers.4.input_layernorm.weight": torch.ones(32)}),
    ]
    folders = [copied(name, str(i)) for i, (name, _) in enumerate(edits)]
    for folder, (_, edit) in zip(folders, edits, strict=True):
        edit_tensors(folder, edit)
    expected = [expected_loss(saved(name)) for name, _ in edits]
    losses = first_losses(1, [flags_for(folder) for folder in folders])
    assert losses == pytest.approx(expected, abs=TOLERANCE)


def test_the_same_command_resumes_from_the_checkpoint_and_not_the_model(copied, tmp_path):
    folder, book = copied("llama"), write_book(tmp_path / "book.txt")
    save_byte_level_tokenizer(folder, 100)
    flags = (
        f"--init-from-hf {folder} --data-path {book} --seq-length 24 --micro-batch-size 2 "
        "--train-iters 3 --lr 0.01 --eval-iters 0 "
    )
    unbroken = pretrain(flags).column("loss")
    resuming = flags + f"--save {tmp_path / 'run'} --load {tmp_path / 'run'} "
    assert pretrain(resuming + "--exit-interval 1").column("loss") == unbroken[:1]
    # The control: without the saved optimizer's moments, the run goes another way.
    forgetful = pretrain(flags + f"--load {tmp_path / 'run'} --no-load-optim")
    assert forgetful.column("loss") != unbroken[1:]
    for file in folder.glob("*.safetensors"):
        file.unlink()
    assert pretrain(resuming).column("loss") == unbroken[1:]


def load_words(folder, rank=0, ranks=1):
    """The word embeddings of one tensor-parallel rank, padded to 128 rows over all."""
    layout = Layout.cut((VOCAB, 32), 0, [128], Group(ranks, rank))
    parameter = torch.nn.Parameter(torch.full(layout.local_shape, torch.nan))
    model = parse_run(["--init-from-hf", str(folder), "--mock-data"], 1).model
    load_pretrained([Weight("words.weight", parameter, layout)], str(folder), model, VOCAB)
    return parameter.detach()


def test_padding_is_zero(saved):
    words = tensors_in(saved("gpt2"))["transformer.wte.weight"]
    assert torch.equal(
        load_words(saved("gpt2"), 1, 2), torch.cat([words[64:], torch.zeros(27, 32)])
    )
    assert torch.equal(load_words(saved("gpt2"), 7, 8), torch.zeros(16, 32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ranks", [1, 4])
def test_loading_allocates_no_tensor_of_note(dtype, ranks, tmp_path):
    """GPT-2 stores linear layers transposed, and the file holds both of the tied pair."""
    with patch.dict(MODELS["gpt2"][1], vocab_size=8000, n_inner=8000, n_layer=1):
        folder = save_random_model("gpt2", tmp_path, dtype)
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t["transformer.wte.weight"].clone()})
    stored = tensors_in(folder)
    model = parse_run(["--init-from-hf", str(folder), "--mock-data"], 1).model
    for name, dim, whole in [
        ("words.weight", 0, stored["transformer.wte.weight"]),
        ("layers.0.fc1.weight", 0, stored["transformer.h.0.mlp.c_fc.weight"].T),
        ("layers.0.fc2.weight", 1, stored["transformer.h.0.mlp.c_proj.weight"].T),
    ]:
        layout = Layout.cut(whole.shape, dim, [8000], Group(ranks, ranks - 1))
        weight = Weight(name, torch.nn.Parameter(torch.empty(layout.local_shape)), layout)
        with closing(MemoryMeter(torch.device("cpu"))) as meter:
            with meter.record() as loading:
                load_pretrained([weight], str(folder), model, 8000)
            with meter.record() as control:
                expected = whole.chunk(ranks, dim)[-1].to(torch.float32, copy=True)
        assert torch.equal(weight.local, expected)
        # torch transposes through a small tile.
        assert loading.peak_bytes < 32 << 10 < weight.local.nbytes <= control.peak_bytes


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != NORM}, f"lacks {NORM};"),
        (lambda t: t | {"lm_head.bias": torch.ones(VOCAB)}, "holds lm_head.bias, for which"),
        (lambda t: t | {"model.layers.3.mlp.up_proj.bias": torch.ones(40)}, "holds model.layers.3"),
        (lambda t: t | {NORM: torch.ones(31)}, rf"{NORM} as \[31\] instead of \[32\]"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, f"{NORM} as I8; .* not quantized"),
        (lambda t: t | {"norm.weight": torch.ones(32)}, f"hold {NORM} twice"),
        (lambda t: t | {"lm_head.weight": torch.ones(VOCAB, 32)}, "ties lm_head.weight .* differ"),
    ],
)
def test_wrong_tensors_are_named(copied, edit, message):
    folder = copied("qwen2")
    edit_tensors(folder, edit)
    with pytest.raises(UserError, match=message):
        load_words(folder)


def test_weights_in_pickles_or_under_another_name(saved, copied):
    single, oldest, sharded, named = (copied("llama", str(index)) for index in range(4))
    tensors = tensors_in(single)
    for folder in (single, oldest, sharded):
        for file in folder.glob("model*"):
            file.unlink()
    torch.save(tensors, single / "pytorch_model.bin")
    torch.save(tensors, oldest / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    shards = {name: f"part{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({k: v for k, v in tensors.items() if shards[k] == shard}, sharded / shard)
    (sharded / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    (named / "model.safetensors.index.json").rename(named / "own.safetensors.index.json")
    edit_json(named / "config.json", transformers_weights="own.safetensors.index.json")
    losses = first_losses(1, [flags_for(folder) for folder in (single, oldest, sharded, named)])
    assert losses == pytest.approx([expected_loss(saved("llama"))] * 4, abs=TOLERANCE)
    edit_json(named / "config.json", transformers_weights="../0/model.safetensors")
    with pytest.raises(UserError, match="in the same folder"):
        load_words(named)


def test_a_pickle_runs_no_code(copied, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = copied("gpt2")
    (folder / "model.safetensors").unlink()
    for content in ({"wte.weight": MakesAFolder()}, {"wte.weight": 3}, [1]):
        torch.save(content, folder / "pytorch_model.bin")
        with pytest.raises(UserError, match="runs no code from a pickle"):
            load_words(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(copied, kept):
    folder = copied("llama")
    shard = sorted(folder.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{shard.name} is not a whole safetensors file"):
        load_words(folder)


def test_a_missing_shard_is_named(copied):
    folder = copied("llama")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        load_words(folder)


@pytest.mark.parametrize("weight_map", [{}, {"a": 3}, {"a": "../x.safetensors"}, {"a": "x.bin"}])
def test_an_index_names_only_safetensors_beside_it(copied, weight_map):
    folder = copied("llama")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(UserError, match=r"weight_map in .* must name"):
        load_words(folder)


def test_an_error_that_one_rank_meets_stops_all(copied):
    folder = copied("qwen2")

    def differ_in_the_last_row(tensors):
        output = tensors["model.embed_tokens.weight"].clone()
        output[-1] += 1
        return tensors | {"lm_head.weight": output}

    edit_tensors(folder, differ_in_the_last_row)
    flags = flags_for(folder, TP2 + "--make-vocab-size-divisible-by 8")
    run = pretrain(flags, 2, check=False)
    assert run.statuses == [2, 2]
    assert all("but they differ" in text and "Traceback" not in text for text in run.outputs)
