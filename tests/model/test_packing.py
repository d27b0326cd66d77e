"""Packed documents, against each document run alone and against Megatron's masks."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megasel.config.reading import parse_config
from megasel.config.training import LossConfig
from megasel.data.indexed import IndexedDataset
from megasel.training.packing import Packing
from tests.data.helpers import write_documents
from tests.model.reference import ReferenceGPT
from tests.ranks import pretrain, words
from tests.steps import (
    EOD,
    LLAMA,
    PACKED,
    PAD,
    PP3,
    SELECTIVE,
    SHARDED,
    SP,
    TINY,
    TP2,
    UNFUSED,
    Case,
    identical,
    mock_samples,
    take_steps,
)

BASE = TINY + "--fp64 --num-layers 3 --init-method-std 0.2 --allow-ambiguous-pad-tokens "
NO_DROPOUT = BASE + "--hidden-dropout 0 --attention-dropout 0 "
PER_TOKEN = " --calculate-per-token-loss "
RUNS = [
    PACKED,
    PACKED + LLAMA + PER_TOKEN + "--window-size 7,0 --window-attn-skip-freq 2 --z-loss-weight 0.1",
    LLAMA + UNFUSED + "--reset-attention-mask",
    "--reset-attention-mask --z-loss-weight 0.01",
    LLAMA + "--reset-position-ids --eod-mask-loss",
]


def megatrons_masks_and_positions(*arguments):
    gpt_dataset = pytest.importorskip("megatron.core.datasets.gpt_dataset")
    return gpt_dataset._get_ltor_masks_and_position_ids(*arguments)


def reference(flags, weights):
    """The cross-entropy of the first batch, and the gradients."""
    config = parse_config(words(flags))
    gpt, packing, losses = ReferenceGPT(config.model, 101).double(), config.loss, []
    gpt.load_state_dict(weights)
    for index in range(8):
        sample = torch.from_numpy(mock_samples(config)[index])
        inputs, labels = sample[:-1], sample[1:]
        _, mask, positions = megatrons_masks_and_positions(
            inputs, EOD, packing.reset_position_ids, False, packing.eod_mask_loss, False
        )
        ends = (inputs[:-1] == EOD).nonzero()[:, 0] + 1 if packing.reset_attention_mask else []
        alone = (
            gpt.logits(inputs[None, a:b], positions=positions[None, a:b])[0]
            for a, b in pairwise([0, *ends, len(inputs)])
        )
        logits = torch.cat(list(alone))
        terms = F.cross_entropy(logits, labels, reduction="none"), logits.logsumexp(1) ** 2
        losses.append(torch.stack(terms, 1)[mask.bool() & (labels != PAD)])
    size = 8 if packing.calculate_per_token_loss else config.run.micro_batch_size
    means = [torch.cat(losses[at : at + size]).mean(0) for at in range(0, 8, size)]
    entropy, z = torch.stack(means).mean(0)
    (entropy + packing.z_loss_weight * z).backward()
    return entropy.item(), {name: weight.grad for name, weight in gpt.named_parameters()}


@pytest.fixture(scope="module")
def runs():
    results = take_steps(1, [Case(NO_DROPOUT + run + " --lr 0", steps=1) for run in RUNS])
    return dict(zip(RUNS, results, strict=True))


@pytest.mark.parametrize("run", RUNS)
def test_loss_and_gradients_are_those_of_each_document_alone(runs, run):
    loss, gradients = reference(NO_DROPOUT + run, runs[run].weights)
    assert runs[run].losses == pytest.approx([loss], rel=1e-9)
    torch.testing.assert_close(runs[run].gradients, gradients, rtol=1e-9, atol=1e-12)
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    assert runs[run].grad_norms == pytest.approx([norm], rel=1e-9)


@pytest.mark.parametrize(
    "other", [*(PACKED.replace(f, "") for f in PACKED.split()), PACKED + PER_TOKEN]
)
def test_the_reference_notices_each_flag(runs, other):
    loss, _ = reference(NO_DROPOUT + other, runs[PACKED].weights)
    assert runs[PACKED].losses != pytest.approx([loss], rel=1e-7)


def test_layouts_and_plans_give_the_same_run_with_dropout():
    flags = BASE + PACKED + PER_TOKEN + "--window-size 20,0 --window-attn-skip-freq 3 "
    plain, planned, unfused, small = take_steps(
        1,
        [
            flags,
            flags + SELECTIVE + "--recompute-verify",
            flags + UNFUSED,
            flags + "--micro-batch-size 1",
        ],
    )
    assert identical(planned, plain)
    parallel = take_steps(2, [flags + TP2 + SP, flags + SHARDED]) + take_steps(3, [flags + PP3])
    for steps in (unfused, small, *parallel):
        assert steps.losses == pytest.approx(plain.losses, rel=1e-9)
        torch.testing.assert_close(steps.gradients, plain.gradients, rtol=1e-9, atol=1e-12)


def test_positions_and_loss_masks_are_megatrons():
    packing = Packing(LossConfig(eod_mask_loss=True), eod=0, pad=None)
    for inputs in np.random.default_rng(0).integers(3, size=(200, 6)):
        _, mask, positions = megatrons_masks_and_positions(
            torch.tensor(inputs), 0, True, False, True, False
        )
        assert packing.positions(inputs == 0).tolist() == positions.tolist()
        assert (packing.labels(inputs + 1, inputs == 0) >= 0).tolist() == mask.bool().tolist()


def test_validation_masks_too_and_data_without_end_tokens_is_noticed(tmp_path):
    # All samples are alike, so frozen weights give training and validation the same loss.
    data = write_documents(tmp_path / "data", [[[1, 2, 3, 100]]] * 400)
    flags = f"{NO_DROPOUT.replace('--mock-data', '')} {PACKED} --data-path {data} --seq-length 8 "
    flags += "--split 1,1,0 --lr 0 --train-iters 1 --eval-iters 2"
    packed, other_end = pretrain(flags), pretrain(flags + " --vocab-size 102")
    assert packed.column("valid_loss") == pytest.approx(packed.column("loss"), rel=1e-12)
    assert "do not end in the end-of-document token 101" in other_end.output
    assert "do not end" not in packed.output


def test_the_end_token_is_looked_for_at_the_end_of_a_long_document(tmp_path):
    data = write_documents(tmp_path / "book", [[[1, 2]] * 2000 + [[3, 100]]])
    assert IndexedDataset(data).seems_to_hold(100)
    assert not IndexedDataset(data).seems_to_hold(99)
