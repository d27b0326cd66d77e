"""Megatron's flags for dividing the layers: its counts, and runs with chunks of any size."""

import contextlib
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megasel.config.layer_split import parse_pipeline_layout
from megasel.config.reading import parse_config
from megasel.errors import UserError
from tests.checkpoint.runs import message_of, succeeded, train, train_each
from tests.steps import PP2, SHARDED, TINY

LAYOUT = " --pipeline-model-parallel-layout "
VIRTUAL = " --num-virtual-stages-per-pipeline-rank "
FIRST, LAST = (f" --decoder-{end}-pipeline-num-layers " for end in ("first", "last"))
EMBEDDING, LOSS = (f" --account-for-{part}-in-pipeline-split " for part in ("embedding", "loss"))


def split_of(flags, layers, stages):
    flags += f" --num-layers {layers} --pipeline-model-parallel-size {stages}"
    return parse_config(flags.split(), stages).parallel.layer_split(layers)


def megatrons_split(layers, stages, chunks, first, last, embedding, loss):
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_config import TransformerConfig

    config = TransformerConfig(
        num_layers=layers,
        hidden_size=8,
        num_attention_heads=1,
        pipeline_dtype=float,
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=chunks,
        num_layers_in_first_pipeline_stage=first,
        num_layers_in_last_pipeline_stage=last,
        account_for_embedding_in_pipeline_split=embedding,
        account_for_loss_in_pipeline_split=loss,
    )
    places = itertools.product(range(chunks) if chunks else [None], range(stages))
    return tuple(get_num_layers_to_build(config, chunk, stage) for chunk, stage in places)


def test_the_counts_and_the_refusals_are_megatrons():
    pytest.importorskip("megatron.core")
    accepted, ends, switch = set(), (None, 1, 2, 4), (False, True)
    for case in itertools.product(
        (2, 6, 7, 10, 12), (2, 3, 4), (None, 2), ends, ends, switch, switch
    ):
        values = zip((VIRTUAL, FIRST, LAST, EMBEDDING, LOSS), case[2:], strict=True)
        flags = " ".join(f"{flag} {value}" for flag, value in values if value)
        ours = theirs = None
        with contextlib.suppress(UserError):
            ours = split_of(flags, *case[:2])
        with contextlib.suppress(AssertionError, ValueError):
            theirs = megatrons_split(*case)
        # Megatron lets the first and last stage take more layers than there are.
        if flags and not (theirs and (min(theirs) < 0 or sum(theirs) != case[0])):
            assert ours == theirs, case
        accepted.add(ours)
    assert {(0, 1, 1, 0), (2, 1, 2, 1), (1, 5, 4), (1, 2, 2, 2)} <= accepted


def test_chunks_of_a_given_size_count_the_ends_too():
    flags = f"--num-layers-per-virtual-pipeline-stage 2 {EMBEDDING} {LOSS}"
    assert split_of(flags, 10, 2) == (1, 2, 2, 2, 2, 1)
    assert split_of(f"{VIRTUAL} 1", 5, 2) is None


@given(st.lists(st.sampled_from([*"t|,()*20EL", "t*3", "(t|)*2", "(|tt)*3", "*99999"]), max_size=7))
def test_a_layout_reads_as_in_megatron_or_is_refused(pieces):
    megatron = pytest.importorskip("megatron.core.transformer.pipeline_parallel_layer_layout")
    text = f"E{''.join(pieces)}L"
    try:
        split = parse_pipeline_layout(text)
    except ValueError:
        return
    theirs = megatron.PipelineParallelLayerLayout(text, len(split))
    theirs.validate_layer_layout(sum(split), None)
    assert split == tuple(theirs.get_num_layers_to_build(pp_rank=n) for n in range(len(split)))


def test_a_layout_repeats_letters_and_groups():
    assert split_of(f"{LAYOUT} Et*3|(tt|)*2,L", 7, 2) == (3, 2, 2, 0)


@pytest.mark.parametrize(
    ("flags", "stages", "message"),
    [
        (LAYOUT + "Ett|tL", 2, "has 3 layers in 2 chunks; give it --num-layers 4"),
        (LAYOUT + "Ett|t|tL", 2, "in a multiple of 2 chunks"),
        (LAYOUT + "Ett||tt|L", 2, "an empty chunk"),
        (LAYOUT + "Ett|ttmL", 2, "multi-token prediction"),
        (LAYOUT + "tt|tt", 2, "must be E, then"),
        (LAYOUT + "E(t*9999)*9999L", 2, "letters long"),
        (LAYOUT + "Ett|ttL", 1, "needs --pipeline-model-parallel-size 2"),
        (LAYOUT + "Ett|ttL" + LOSS, 2, "exclude each other"),
        (FIRST + "1 --num-layers-per-virtual-pipeline-stage 1", 2, "exclude each other"),
        (FIRST + "1 --pipeline-layer-split auto", 2, "drop it or --pipeline-layer-split"),
        (FIRST + "1", 3, "cannot share the rest of the 4 layers equally"),
        (FIRST + "4" + LAST + "4", 1, "cannot share"),
        (FIRST + "1" + VIRTUAL + "2", 2, "must divide each stage's layers, which are 1, 3"),
        (LOSS, 2, "2 chunks must divide --num-layers 4, plus 1 for --account-for-loss"),
    ],
)
def test_mistakes_name_their_cause(flags, stages, message):
    with pytest.raises(UserError, match=message):
        split_of(flags, 4, stages)


RUN = TINY + "--num-layers 3 --seq-length 24 --fp64 --train-iters 2 --eval-iters 1 "


def assert_same_run_as_predicted(run, alone):
    for key in ("loss", "grad_norm", "valid_loss"):
        assert run.column(key) == pytest.approx(alone.column(key), rel=1e-9)
    row = run.metrics[1]
    assert row["peak_bytes"] == pytest.approx(row["predicted_peak_bytes"], rel=0.01)


def test_chunks_of_any_size_give_the_same_run_and_the_predicted_peak(tmp_path):
    alone, plan = train(RUN), tmp_path / "plan.json"
    jobs = [
        f"{LAYOUT} E|tt|t|L --recompute-granularity uniform",
        f"{LAYOUT} E|tttL --activation-budget 0.4 --save-recompute-plan {plan}",
        f"--recompute-plan {plan}",
        f"{LAYOUT} Ettt|L --memory-budget 1GiB",
        f"{LAYOUT} E|tttL --memory-budget 1000",
    ]
    *runs, refused = train_each(2, [RUN + PP2 + job for job in jobs], isolated=True)
    for run in map(succeeded, runs):
        assert_same_run_as_predicted(run, alone)
    assert json.loads(plan.read_text())["split"] == [0, 3]
    assert [run.metrics[1]["activation_bytes"][0] for run in runs[1:3]] == [0, 0]
    assert "auto in place of --pipeline-model-parallel-layout" in message_of(refused)
    (sharded,) = train_each(4, [f"{RUN} {PP2} {SHARDED} {LAYOUT} E|t|tt|L"])
    assert_same_run_as_predicted(succeeded(sharded), alone)
