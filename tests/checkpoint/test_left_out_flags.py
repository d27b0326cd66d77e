"""A loaded run keeps the flags that a command leaves out, and follows those that it gives."""

import pytest

from megasel.checkpoint.manifest import GIVEN, read_manifest
from megasel.config.training import OptimizerConfig
from megasel.errors import UserError
from megasel.runspec.command_line import parse_run
from tests.checkpoint.runs import (
    MOCK,
    assert_same_run,
    checkpoint,
    copy_run,
    edit_manifest,
    into,
    refusal,
    succeeded,
    train,
    train_each,
)
from tests.ranks import warnings_in, words

BARE = "--mock-data --distributed-backend gloo --make-vocab-size-divisible-by 16 "
UNUSUAL = (
    "--seed 7 --weight-decay 0.3 --clip-grad 0.1 --adam-beta2 0.9 --z-loss-weight 0.1 --bf16 "
    "--calculate-per-token-loss --rampup-batch-size 2 2 6 --min-lr 1e-3 --decoupled-lr 0.02 "
    "--lr-decay-style WSD --lr-wsd-decay-iters 3 --lr-decay-iters 7 --eval-iters 1 "
    "--eval-interval 3 "
)


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unusual")
    train(MOCK + UNUSUAL + into(folder) + "--save-interval 2")
    return folder


def parse(folder, flags="", ranks=1, data="--mock-data"):
    return parse_run(words(f"{data} --load {folder} {flags}"), ranks)


def with_flags(run, tmp_path, **flags):
    path = checkpoint(copy_run(run, tmp_path / "edited", through=2), 2)
    edit_manifest(path, flags=read_manifest(path).flags | flags)
    return path


def test_a_resume_that_names_only_its_data_is_the_unbroken_run(unusual, tmp_path):
    run = copy_run(unusual, tmp_path / "run", through=2)
    for more in ("--exit-interval 5", ""):
        output = train(BARE + into(run) + more).output
        assert "--rampup-batch-size 2 2 6" in output
        assert not warnings_in(output)
    assert_same_run(run, unusual)


@pytest.mark.parametrize("way", ["--no-load-optim", "--skip-train"])
def test_so_are_the_flags_without_the_optimizer(unusual, way):
    config, whole = parse(unusual, way), parse(unusual, MOCK + UNUSUAL)
    assert (config.optimizer, config.loss) == (whole.optimizer, whole.loss)
    assert (config.precision.bf16, config.run.seed, config.train_iters) == (True, 7, 8)


def test_the_default_batch_does_not_follow_the_ranks(tmp_path):
    flags = MOCK.replace("--global-batch-size 4", "") + into(tmp_path) + "--micro-batch-size 4 "
    train(flags + "--exit-interval 1")
    (resumed,) = train_each(2, [flags + "--micro-batch-size 2 --exit-interval 2"])
    assert succeeded(resumed).column("batch_size") == [4, 4]
    assert parse(tmp_path, "--micro-batch-size 1").global_batch_size == 4
    with pytest.raises(UserError, match=r"4 data-parallel ranks \(from the checkpoint: --micro"):
        parse(tmp_path, ranks=4)
    assert parse(tmp_path, "--skip-train", ranks=4).global_batch_size == 8


def test_a_given_flag_replaces_those_for_the_same_thing(unusual):
    assert parse(unusual, "--bf16 false").precision.dtype_name == "float32"
    assert parse(unusual, "--fp16").precision.dtype_name == "float16"
    assert parse(unusual, "--fp16 false").precision.dtype_name == "bfloat16"
    assert parse(unusual, "--train-samples 400").run.train_iters is None
    assert parse(unusual, "--lr-warmup-fraction 0.1").optimizer.lr_warmup_iters is None
    assert parse(unusual, "--lr-decay-style cosine").optimizer.lr_wsd_decay_iters is None
    assert parse(unusual, "--global-batch-size 4").batch_sizes.since(0) == [2, 4]
    assert parse(unusual, "--global-batch-size 8").batch_sizes.since(0) == [8]
    assert parse(unusual, "--step-batch-size-schedule 0:2,64:6").batch_sizes.since(0) == [2, 6]
    assert parse(unusual, "--new-lr-schedule rewarm").optimizer.lr_decay_iters is None


@pytest.mark.parametrize("way", ["", "--finetune"])
@pytest.mark.parametrize("steps", [None, [[0, 2], [64, 4]]])
def test_a_new_ramp_ends_at_the_runs_batch_size(unbroken, tmp_path, way, steps):
    path = with_flags(unbroken, tmp_path, step_batch_size_schedule=steps, global_batch_size=None)
    assert parse(path, f"{way} --rampup-batch-size 2 2 20").batch_sizes.since(0) == [2, 4]


def test_a_finetune_keeps_the_method_and_the_peak_rate_but_has_its_own_schedule(unusual):
    config = parse(unusual, "--finetune")
    rates = config.optimizer
    assert (rates.lr, rates.decoupled_lr, rates.weight_decay) == (0.01, 0.02, 0.3)
    assert (rates.lr_warmup_iters, rates.lr_decay_iters, rates.min_lr) == (None, None, 0)
    assert (config.batch_sizes.since(0), config.train_iters) == ([4], 8)
    assert config.precision.bf16
    own = parse(unusual, "--finetune --lr 1e-5 --micro-batch-size 1")
    assert (own.optimizer.lr, own.optimizer.decoupled_lr, own.global_batch_size) == (1e-5, None, 1)


@pytest.mark.parametrize("way", ["", "--finetune", "--skip-train"])
def test_the_runs_data_is_read_and_divided_as_it_was(unbroken, tmp_path, way):
    data = {"data_path": ["1", "a.jsonl"], "split": "5,4,1", "json_key": "body", "mock_data": False}
    path = with_flags(unbroken, tmp_path, **data)
    same = parse(path, way, data="--data-path 1 a.jsonl 2 b.jsonl").data
    assert (same.split, same.json_key) == ("5,4,1", "body")
    other = parse(path, way, data="--data-path 1 moved.jsonl").data
    assert (other.split == "5,4,1", other.json_key == "body") == (not way, not way)
    parse(path, way, data="--train-data-path a.jsonl")  # Which would refuse a --split.


@pytest.mark.parametrize("way", ["", "--finetune", "--no-load-optim", "--skip-train --finetune"])
def test_loaded_weights_never_get_the_demo_corpus(unbroken, way):
    assert "names no data" in refusal(f"--distributed-backend gloo --load {unbroken} {way}")


def test_a_flag_for_loading_needs_a_checkpoint(unbroken, tmp_path):
    for flags in (f"--load {unbroken}x", f"--load {tmp_path} --save {tmp_path}/new"):
        assert "holds no checkpoint; check the path" in refusal(MOCK + flags)
    assert "--finetune has no weights" in refusal(MOCK + "--finetune")
    assert "--ckpt-step 2 needs --load" in refusal(MOCK + "--ckpt-step 2")
    fresh = train(f"{MOCK} --load {tmp_path}/./run/ --save {tmp_path}/run --exit-interval 1")
    assert fresh.column("iteration") == [1]


def test_loss_scale_flags_take_effect_on_a_resume(tmp_path):
    first = train(
        f"{MOCK} --fp16 --initial-loss-scale 4 --loss-scale-window 1 --save {tmp_path} "
        "--exit-interval 2"
    )
    assert first.column("loss_scale") == [4, 8]
    flags = f"{BARE} --load {tmp_path} --exit-interval 3 "
    scales = {
        "": 16,
        "--initial-loss-scale 4": 16,
        "--initial-loss-scale 64": 64,
        "--loss-scale 2": 2,
    }
    for change, scale in scales.items():
        assert train(flags + change).column("loss_scale") == [scale]


def test_an_evaluation_needs_no_apex(unbroken, tmp_path):
    path = with_flags(unbroken, tmp_path, apex_norms=True)
    assert [parse(path, way).run.apex_norms for way in ("", "--skip-train")] == [True, False]


def test_another_spelling_of_a_path_is_the_same_data(unbroken, tmp_path):
    data = {"data_path": ["a.jsonl"], "split": "5,4,1", "json_key": "body", "mock_data": False}
    path = with_flags(unbroken, tmp_path, **data)
    same = parse(path, "--finetune", data="--data-path ./a.jsonl").data
    assert (same.split, same.json_key) == ("5,4,1", "body")


def test_a_change_of_the_mix_leaves_validation_as_it_was(unbroken, tmp_path):
    ways = {"full_validation": True, "multiple_validation_sets": True}
    data = {"train_data_path": ["a"], "valid_data_path": ["v", "w"], "mock_data": False}
    path = with_flags(unbroken, tmp_path, **data, **ways, validation_set_names=["x", "y"])

    def validation(paths, flags=""):
        kept = parse(path, flags, data=paths).data
        return kept.full_validation, kept.multiple_validation_sets, kept.validation_set_names

    assert validation("--train-data-path 1 a 2 b --valid-data-path v w") == (True, True, ("x", "y"))
    assert validation("--train-data-path a --valid-data-path v w z") == (True, True, ())
    assert validation("--valid-data-path z", "--skip-train") == (False, False, ())
    assert validation("--mock-data") == (False, False, ())


@pytest.mark.parametrize("flag", ["--override-opt_param-scheduler", "--override-lr-scheduler"])
def test_megatrons_override_resets_the_schedule_as_it_says(unusual, flag):
    assert parse(unusual, f"{flag} --lr 1e-5").optimizer == OptimizerConfig(
        lr=1e-5, clip_grad=0.1, adam_beta2=0.9
    )
    assert parse(unusual, flag).optimizer.lr == 0.01


def test_a_schedule_that_overruled_the_flags_is_kept(unusual, tmp_path):
    flags = BARE + into(copy_run(unusual, tmp_path / "run", through=2))
    train(flags + "--use-checkpoint-opt-param-scheduler --global-batch-size 8 --exit-interval 3")
    whole = train(f"{BARE} --load {tmp_path}/run --use-checkpoint-opt-param-scheduler").column("lr")
    assert train(f"{BARE} --load {tmp_path}/run").column("lr") == whole
    for change in ("--lr 0.005", "--use-checkpoint-opt-param-scheduler false"):
        assert train(f"{BARE} --load {tmp_path}/run {change}").column("lr") != whole


def test_a_finetune_of_a_format_2_anneal_does_not_take_the_default_rate(tmp_path):
    train(f"{MOCK} --lr 1e-5 --lr-decay-style constant --save {tmp_path} --exit-interval 2")
    train(f"{BARE} --load {tmp_path} --save {tmp_path} --new-lr-schedule anneal --exit-interval 3")
    path = checkpoint(tmp_path, 3)
    flags = {name: value for name, value in read_manifest(path).flags.items() if name != GIVEN}
    edit_manifest(path, flags=flags | {"lr": 1e-3})
    assert parse(path, "--finetune").optimizer.lr == 1e-5


def test_a_run_says_when_it_saves(tmp_path):
    flags = MOCK + "--exit-interval 1 "
    assert "the trained weights will not be kept" in train(flags).output
    assert "only as the job ends" in train(f"{flags} --save {tmp_path}").output
