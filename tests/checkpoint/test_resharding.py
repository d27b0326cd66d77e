"""A checkpoint from one layout goes on under any other, with dropout on."""

from unittest.mock import patch

import pytest

from tests.checkpoint.runs import (
    MOCK,
    checkpoint,
    history,
    into,
    same_tensors,
    succeeded,
    tensors_in,
    train,
    train_each,
)
from tests.ranks import warnings_in
from tests.steps import CP2, INTERLEAVED, LLAMA, PIECES, PP2, SHARDED, SP, TP2, TP4, ZERO2, ZERO3

DEEP = MOCK + "--num-layers 4 --train-iters 5 "
MODELS = {"gpt": DEEP, "llama": DEEP + LLAMA, "bf16": DEEP + " --bf16 "}
# bfloat16 rounds partial sums, which differ between layouts.
TOLERANCES = {"gpt": 1e-4, "llama": 1e-4, "bf16": 5e-3}
RESUMED = [
    ("gpt", 1, ""),
    ("gpt", 2, ZERO2),
    ("gpt", 2, PP2 + "--pipeline-layer-split 1,3"),
    ("gpt", 2, INTERLEAVED),
    # The last rank's share of the vocabulary is nothing but padding.
    ("gpt", 4, TP4 + SP + "--make-vocab-size-divisible-by 48"),
    ("llama", 1, ""),
    ("llama", 4, TP2 + SHARDED),
    ("llama", 4, CP2 + ZERO3 + PIECES),
    ("bf16", 1, ""),
    ("bf16", 2, SHARDED),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Whole runs at TP2 x PP2, with a checkpoint at iteration 2."""
    folders = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    jobs = [MODELS[name] + TP2 + PP2 + into(folders[name]) + "--save-interval 2" for name in MODELS]
    for run in train_each(4, jobs):
        succeeded(run)
    return folders


def resume(name, sources):
    return f"{MODELS[name]} --load {checkpoint(sources[name], 2)} "


def later_losses(folder):
    return [row["loss"] for row in history(folder)[2:]]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_from_tp2_pp2_to_other_layouts_and_on_to_one_process(ranks, sources, tmp_path):
    cases = [(name, layout) for name, count, layout in RESUMED if count == ranks]
    folders = [tmp_path / str(index) for index in range(len(cases))]
    jobs = [
        f"{resume(name, sources)} {layout} --save {folder} --exit-interval 4"
        for (name, layout), folder in zip(cases, folders, strict=True)
    ]
    for (name, layout), folder, run in zip(cases, folders, train_each(ranks, jobs), strict=True):
        assert not warnings_in(succeeded(run).output)
        losses = run.column("loss") + train(f"{MODELS[name]} --load {folder}").column("loss")
        expected = pytest.approx(later_losses(sources[name]), abs=TOLERANCES[name], rel=0)
        assert losses == expected, (name, layout)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("change", ["--no-load-optim", "--hidden-dropout 0"])
def test_control_the_tolerance_shows_lost_moments_or_masks(name, change, sources):
    losses = train(resume(name, sources) + change).column("loss")
    assert losses != pytest.approx(later_losses(sources[name]), abs=TOLERANCES[name], rel=0)


def test_stored_tensors_are_whole_unpadded_master_weights(sources):
    tensors = tensors_in(checkpoint(sources["bf16"], 2))
    assert {str(tensor.dtype) for tensor in tensors.values()} == {"torch.float32"}
    names = [key.removeprefix("model.") for key in tensors if key.startswith("model.")]
    kinds = ("model", "optimizer.exp_avg", "optimizer.exp_avg_sq")
    assert tensors.keys() == {f"{kind}.{name}" for kind in kinds for name in names}
    assert [t.shape for t in tensors.values() if len(t) > 100] == [(101, 16)] * 3


def test_large_tensors_are_cut_into_blocks(unbroken, tmp_path):
    def small_blocks():
        return patch("megasel.checkpoint.blocks.MAX_BLOCK_BYTES", 1000)

    train(f"{MOCK} --load {checkpoint(unbroken, 6)} --save {tmp_path}", small_blocks)
    assert same_tensors(checkpoint(tmp_path, 8), checkpoint(unbroken, 8))
    files = [checkpoint(folder, 8) / ".metadata" for folder in (tmp_path, unbroken)]
    assert files[0].stat().st_size > files[1].stat().st_size
