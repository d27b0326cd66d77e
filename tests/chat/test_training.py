"""Training on conversations: its numbers, its length, its splits and its resumes."""

import json
import re
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from megasel.checkpoint.manifest import MANIFEST
from megasel.config.training import LossConfig
from megasel.device.kernels import Kernels
from megasel.parallel.tokens import TensorParallel
from megasel.parallel.vocabulary import LabelledTokens, VocabParallelTable
from megasel.runspec.command_line import parse_run
from tests.chat.runs import (
    TEMPLATE,
    conversations,
    loss_alone,
    save_chat_model,
    write_conversations,
)
from tests.ranks import pretrain, words
from tests.steps import CP2, INTERLEAVED, PP2, SP, TP2, ZERO3, ZERO_BUBBLE

# These fill four samples of 48 tokens.
FEW = conversations(8)
MANY = conversations(60, seed=1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat_model(folder / "model")
    write_conversations(folder / "few.jsonl", FEW)
    write_conversations(folder / "many.jsonl", MANY)
    return folder


def command(root, flags, data="many.jsonl"):
    data_flag = f"--data-path {root / data}" if data else ""
    return f"--init-from-hf {root}/model --sft --seq-length 48 {data_flag} {flags}"


def one_step(root, flags="", ranks=1):
    flags = f"--fp64 --split 1 --global-batch-size 4 {flags}"
    run = pretrain(command(root, flags, "few.jsonl"), ranks)
    assert "of 4 samples" in run.output
    (row,) = run.metrics
    return row["loss"], row["grad_norm"]


@pytest.fixture(scope="module")
def packed_step(root):
    return one_step(root)


@pytest.mark.quick
def test_each_conversation_has_the_loss_and_gradients_that_it_has_alone(root, packed_step):
    # transformers computes its norms and rotary angles in fp32.
    assert packed_step == pytest.approx(loss_alone(root / "model", FEW), rel=1e-5)
    assert packed_step != pytest.approx(loss_alone(root / "model", FEW, joined=True), rel=1e-3)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--micro-batch-size 4 --recompute-granularity full"),
        (2, ZERO3),
        (2, TP2 + SP + "--micro-batch-size 2"),
        (2, CP2),
        (2, PP2 + ZERO_BUBBLE),
        (2, INTERLEAVED),
        (4, "--pipeline-model-parallel-size 4"),
    ],
)
def test_every_layout_takes_the_same_step(root, packed_step, ranks, layout):
    assert one_step(root, layout, ranks) == pytest.approx(packed_step, rel=1e-9)


def test_a_context_rank_may_have_no_label(root, tmp_path):
    long_question = {"role": "user", "content": "w1 " * 30}
    rows = [[long_question, {"role": "assistant", "content": "w2"}]]
    data = write_conversations(tmp_path / "late.jsonl", rows)
    (row,) = pretrain(command(root, f"--fp64 {CP2} {ZERO3}", data), 2).metrics
    expected = loss_alone(root / "model", rows)
    assert (row["loss"], row["grad_norm"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("count", [0, 1, 70, 300])
def test_only_labelled_tokens_get_logits(count):
    generator = torch.Generator().manual_seed(count)
    table = VocabParallelTable(50, 8, 1, TensorParallel(), Kernels("cpu")).double()
    table.weight.data = torch.randn(50, 8, generator=generator).double()
    hidden = torch.randn(300, 8, generator=generator).double().requires_grad_()
    order = torch.randperm(300, generator=generator)
    labels = torch.randint(50, (300,), generator=generator).index_fill(0, order[count:], -1)
    with patch.object(F, "linear", side_effect=F.linear) as linear:
        loss = table.loss(hidden, labels, 1.0, labelled=LabelledTokens(order, count))
    loss.backward()
    assert sum(len(call.args[0]) for call in linear.call_args_list) == max(1, count)

    inputs = [tensor.detach().requires_grad_() for tensor in (hidden, table.weight)]
    expected = F.cross_entropy(F.linear(*inputs), labels, ignore_index=-1, reduction="sum")
    gradients = torch.autograd.grad(expected, inputs)
    torch.testing.assert_close((loss, hidden.grad, table.weight.grad), (expected, *gradients))


def samples_in(run):
    return int(run.output.split("% of ")[1].split()[0])


@pytest.mark.parametrize(("flags", "epochs"), [("", 1), ("--train-epochs 2.5", 2.5)])
def test_the_length_is_in_epochs(root, flags, epochs):
    run = pretrain(command(root, f"--global-batch-size 4 {flags}"))
    consumed = run.metrics[-1]["consumed_samples"]
    assert 0 <= consumed - epochs * samples_in(run) < 4
    assert run.metrics[-1]["lr"] < run.metrics[0]["lr"] / 4
    assert "[[" in run.output


def test_validation_is_the_mean_over_the_labels_of_all_held_out_conversations(root):
    flags = "--fp64 --split 75,25 --global-batch-size 4 --lr 0 --train-iters 1"
    expected, _ = loss_alone(root / "model", MANY[45:])
    trained = pretrain(command(root, flags), 2)
    assert trained.column("valid_loss")[-1] == pytest.approx(expected, rel=1e-5)
    evaluated = pretrain(command(root, flags + " --skip-train --full-validation"))
    assert evaluated.column("valid_loss") == pytest.approx([expected], rel=1e-5)


def test_a_path_that_is_too_small_to_split_leaves_the_others_their_validation(root):
    blend = f"--data-path 3 {root}/many.jsonl 1 {root}/few.jsonl"
    run = pretrain(command(root, f"{blend} --lr 0 --train-iters 1", None))
    expected, _ = loss_alone(root / "model", MANY[58:])
    assert run.column("valid_loss")[-1] == pytest.approx(expected, rel=1e-4)
    assert "validation leaves a path out" in run.output


def test_a_resume_keeps_the_bits_the_template_and_its_date(root, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("w{{ strftime_now('%d') | int }} " + TEMPLATE)
    blend = f"--data-path 3 {root}/many.jsonl 1 {root}/few.jsonl --split 1"
    first = f"--chat-template {template} --hidden-dropout 0.1 --global-batch-size 4 --lr 0.01 "
    first += "--train-epochs 2 --chat-template-date 2020-02-"
    whole = pretrain(command(root, f"{blend} {first}17", None))

    saving = f"{blend} --save {tmp_path}/run --load {tmp_path}/run"
    pretrain(command(root, f"{saving} {first}17 --exit-interval 9", None))
    resumed = pretrain(f"{saving} --data-cache-path {tmp_path}/another-cache")
    assert resumed.column("loss") == whole.column("loss")[9:]
    assert len(resumed.metrics) > 3
    another_day = pretrain(command(root, f"{blend} {first}18 --exit-interval 1", None))
    assert another_day.column("loss") != whole.column("loss")[:1]

    template.write_text(TEMPLATE)
    refused = pretrain(f"{saving} --chat-template {template} --train-epochs 3", check=False)
    assert "another chat template" in refused.output


def test_a_run_stores_the_day_on_which_it_began(root, tmp_path):
    pretrain(command(root, f"--save {tmp_path} --train-iters 1"))
    (manifest,) = tmp_path.glob(f"iter_*/{MANIFEST}")
    assert json.loads(manifest.read_text())["flags"]["chat_template_date"].startswith("20")


def test_long_conversations_are_never_cut_or_dropped_unasked(root, tmp_path):
    def with_question_of(words):
        question = {"role": "user", "content": "w1 " * words}
        return [question, {"role": "assistant", "content": "w2 " * 20}]

    rows = [with_question_of(30), with_question_of(50), *FEW]
    flags = command(root, "--split 1", write_conversations(tmp_path / "long.jsonl", rows))
    refused = pretrain(flags, 2, check=False)
    assert all(refused.statuses)
    assert "2 conversations" in refused.output
    assert "--seq-length 77" in refused.output
    assert "10 sequences fill" in pretrain(flags + " --seq-length 77").output
    assert "8 sequences fill" in pretrain(flags + " --long-conversations skip").output
    cut = pretrain(flags + " --long-conversations truncate").output
    assert "9 sequences fill" in cut
    assert "leaves 1 without an answer" in cut


def test_the_budget_holds_however_many_tokens_have_labels(root, tmp_path):
    answer = {"role": "assistant", "content": "w2 " * 240}
    rows = [*MANY, *[[{"role": "user", "content": word}, answer] for word in ("w1", "w2")]]
    data = write_conversations(tmp_path / "mixed.jsonl", rows)
    flags = command(root, "--split 1 --seq-length 256 --log-memory-to-tensorboard", data)
    plain = pretrain(flags)
    peaks = [peak for (peak,) in plain.column("peak_bytes")[1:]]
    assert max(peaks) == pytest.approx(plain.metrics[-1]["predicted_peak_bytes"][0], rel=0.03)
    budget = int(0.8 * max(peaks))
    budgeted = pretrain(f"{flags} --memory-budget {budget}")
    assert max(peak for (peak,) in budgeted.column("peak_bytes")) <= budget
    assert budgeted.column("loss") == plain.column("loss")


def test_fine_tuning_takes_no_length_from_a_run_on_text(root, tmp_path):
    (tmp_path / "text.txt").write_text("w1 w2 w3 " * 400)
    text = f"--init-from-hf {root}/model --seq-length 48 --data-path {tmp_path}/text.txt --split 1"
    first = pretrain(f"{text} --train-epochs 1 --save {tmp_path}/run")
    assert first.metrics[-1]["consumed_samples"] == 32  # 25 samples, in batches of 8.
    chat = f"--load {tmp_path}/run --finetune --sft --data-path {root}/many.jsonl"
    run = pretrain(chat)
    assert len(run.metrics) == samples_in(run)


@pytest.fixture(scope="module")
def half_done(root):
    """This is the folder of a run of two epochs, which stopped after the first."""
    flags = "--split 1 --micro-batch-size 8 --train-epochs 2 --exit-interval 3"
    pretrain(command(root, f"{flags} --save {root}/half-done"))
    return root / "half-done"


def test_a_resume_is_planned_with_the_microbatch_size_of_its_run(root, half_done):
    for sft in ("", "--sft"):
        config = parse_run(words(f"--load {half_done} --data-path {root}/many.jsonl {sft}"), 1)
        assert config.run.micro_batch_size == 8


@pytest.mark.parametrize("job", ["--finetune", "--skip-train"])
def test_a_job_on_text_takes_nothing_that_sft_implied(half_done, job):
    config = parse_run(words(f"--load {half_done} --mock-data {job}"), 1)
    assert config.loss == LossConfig()
    if job == "--finetune":
        assert config.train_epochs is None


def test_fp16_learns_from_most_batches_of_a_short_run(root):
    def skipped(flags):
        output = pretrain(command(root, f"--fp16 --log-interval 1 --train-iters 12 {flags}")).output
        return sum(map(int, re.findall(r"skipped iterations: +(\d+)", output)))

    assert skipped("") <= 3
    assert skipped(f"--initial-loss-scale {2**32}") > 10


def test_a_resume_in_epochs_is_refused_an_epoch_of_another_size(root, half_done):
    # The run would otherwise count its short samples as long ones, and seem complete.
    longer = f"--load {half_done} --data-path {root}/many.jsonl --seq-length 192"
    refused = pretrain(longer, check=False)
    assert all(refused.statuses)
    advised = re.search(r"give (--train-samples \d+)", refused.output)[1]
    assert pretrain(f"{longer} {advised} --micro-batch-size 1 --global-batch-size 1").metrics
