"""What the parallel flags imply: the layers in each chunk, the ZeRO stage and the batch size."""

from dataclasses import replace

import pytest

from megasel.config.reading import parse_config
from megasel.errors import UserError

pytestmark = pytest.mark.quick

TWO_STAGES = "--pipeline-model-parallel-size 2 "


@pytest.mark.parametrize(
    ("flags", "layers", "split"),
    [
        ("", 7, None),
        ("--account-for-embedding-in-pipeline-split", 7, (3, 4)),
        ("--account-for-loss-in-pipeline-split", 7, (4, 3)),
        ("--decoder-first-pipeline-num-layers 2", 7, (2, 5)),
        ("--num-layers-per-virtual-pipeline-stage 2", 8, (2, 2, 2, 2)),
        ("--pipeline-model-parallel-layout Et|(tt|)*2tL", 6, (1, 2, 2, 1)),
        # The first stage has the first and the last chunk, and the first gets its odd layer.
        ("--pipeline-schedule v --pipeline-layer-split 5,2", 7, (3, 1, 1, 2)),
    ],
)
def test_the_layers_in_each_chunk(flags, layers, split):
    config = parse_config(f"{TWO_STAGES} --num-layers {layers} {flags}".split(), 2)
    assert config.parallel.layer_split(layers) == split


@pytest.mark.parametrize(
    ("flags", "ranks", "stage"),
    [
        ("", 2, 0),
        ("--use-distributed-optimizer", 2, 1),
        ("--data-parallel-sharding-strategy optim_grads", 2, 2),
        ("--data-parallel-sharding-strategy optim_grads_params --use-distributed-optimizer", 2, 3),
        ("--data-parallel-sharding-strategy optim_grads_params", 1, 0),
    ],
)
def test_the_zero_stage_is_the_highest_that_a_flag_asks_for(flags, ranks, stage):
    assert parse_config(flags.split(), ranks).zero_stage == stage


def test_only_an_evaluation_rounds_a_checkpoints_batch_size_up():
    flags = ["--micro-batch-size", "2", "--global-batch-size", "8"]

    def on_three_ranks(argv, kept):
        return replace(
            parse_config(argv), world_size=3, inherited_run_fields=kept
        ).global_batch_size

    assert on_three_ranks([*flags, "--skip-train"], kept=("global_batch_size",)) == 12
    assert on_three_ranks([*flags, "--skip-train"], kept=()) == 8
    assert on_three_ranks(flags, kept=("global_batch_size",)) == 8


@pytest.mark.parametrize(
    ("flags", "ranks", "remedy"),
    [
        ("--tensor-model-parallel-size 3", 3, "this model takes 1, 2 or 4$"),
        ("--tensor-model-parallel-size 2 --context-parallel-size 4", 8, "this model takes 1 or 2$"),
        ("--context-parallel-size 4 --seq-length 30", 4, "make it 28 or 32$"),
    ],
)
def test_a_layout_that_cannot_divide_the_model_is_told_what_would(flags, ranks, remedy):
    with pytest.raises(UserError, match=remedy):
        parse_config(flags.split(), ranks)
