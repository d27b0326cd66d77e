"""A mixture of experts against a plain model in which every expert sees every token."""

import numpy as np
import pytest
import torch

from megasel.config.reading import parse_config
from tests.experts.models import EP2, EVERYTHING, EXPERTS, MIXTRAL, gpu_style_kernels, small_rounds
from tests.model.reference import ReferenceGPT, among_best
from tests.model.test_reference import keyed_dropout
from tests.ranks import words
from tests.steps import GEMMA, SELECTIVE, TINY, Case, mock_samples, take_steps

BASE = TINY + "--fp64 --init-method-std 0.2 --lr 0.01 --weight-decay 0.3 --lr-decay-style constant "
ALL_LOSSES = " --moe-router-load-balancing-type aux_loss seq_aux_loss global_aux_loss "
ALL_LOSSES += "--moe-aux-loss-coeff 0.1 0.2 0.3 "
MODELS = {
    "mixtral": MIXTRAL + SELECTIVE,
    "everything": EVERYTHING + ALL_LOSSES,
    "top 1": EXPERTS + "--moe-router-topk 1 --moe-router-pre-softmax --moe-layer-freq 2",
    "groups": MIXTRAL
    + "--moe-router-score-function sqrtsoftplus --moe-router-topk 4 --moe-router-num-groups 4 "
    "--moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5 "
    "--moe-shared-expert-intermediate-size 8 --mlp-chunks-for-training 3",
    "gemma": GEMMA + EXPERTS + ALL_LOSSES + "--moe-router-pre-softmax --moe-router-dtype fp32",
}


def router_losses(layer, counts_so_far):
    """Return Megatron's losses for one microbatch, and its plain top-k counts."""
    experts = layer.scores.shape[-1]
    is_chosen = among_best(layer.scores, layer.model.moe_router_topk).double()
    counts = is_chosen.sum((0, 1))

    def balance(counts, scores):
        return experts * (counts / counts.sum(-1, keepdim=True) * scores).sum(-1).mean()

    return counts, {
        "aux_loss": balance(counts, layer.scores.mean((0, 1))),
        "seq_aux_loss": balance(is_chosen.sum(1), layer.scores.mean(1)),
        "global_aux_loss": balance(counts_so_far + counts, layer.scores.mean((0, 1))),
        "z_loss": layer.logits.logsumexp(-1).square().mean(),
    }


def reference_steps(flags, initial, steps):
    """Return the losses, the first step's gradients and routing, and the final weights."""
    config = parse_config(words(flags))
    gpt = ReferenceGPT(config.model, 101).double()
    offset = {n: config.model.apply_layernorm_1p and n.endswith("norm.weight") for n in initial}
    gpt.load_state_dict({name: weight + offset[name] for name, weight in initial.items()})
    trained = {name: p for name, p in gpt.named_parameters() if p.requires_grad}
    decays = {name: p.dim() == 2 and "biases" not in name for name, p in trained.items()}
    groups = [{"params": [p], "weight_decay": 0.3 * decays[n]} for n, p in trained.items()]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    layers = [layer for layer in gpt.layers if layer.has_experts]
    coefficients = config.loss.router_losses
    losses, first = [], None
    for step in range(steps):
        loss = 0
        loads = torch.zeros(len(layers), config.model.num_experts, dtype=torch.float64)
        plain_counts = loads.clone()
        logged = {name: np.zeros(len(layers)) for name in coefficients}
        for start in range(8 * step, 8 * step + 8, 2):
            samples = range(start, start + 2)
            tokens = torch.from_numpy(np.stack([mock_samples(config)[index] for index in samples]))
            total = gpt(tokens, keyed_dropout(config, samples)) / 4
            loss += total.item()
            for row, layer in enumerate(layers):
                counts, by_name = router_losses(layer, plain_counts[row])
                plain_counts[row] += counts
                loads[row] += (layer.weights > 0).sum((0, 1))
                for name, coefficient in coefficients.items():
                    total = total + coefficient * by_name[name] / 4
                    logged[name][row] += by_name[name].item() / 4
            total.backward()
        first = first or ({name: p.grad.clone() for name, p in trained.items()}, loads, logged)
        losses.append(loss)
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for layer, load in zip(layers, loads, strict=True):
            if layer.router.bias is not None:
                layer.router.bias += 0.01 * torch.sign(load.mean() - load)
    weights = {name: weight - 1.0 * offset[name] for name, weight in gpt.state_dict().items()}
    return losses, *first, weights


@pytest.fixture(scope="module")
def runs():
    cases = [
        Case(BASE + model, steps=steps, kernels=small_rounds)
        for model in MODELS.values()
        for steps in (0, 2)
    ]
    results = take_steps(1, cases)
    return {name: results[2 * i : 2 * i + 2] for i, name in enumerate(MODELS)}


@pytest.mark.parametrize("name", MODELS)
def test_losses_gradients_loads_and_updates(runs, name):
    start, steps = runs[name]
    losses, gradients, loads, logged, weights = reference_steps(
        BASE + MODELS[name], start.weights, 2
    )
    assert steps.losses == pytest.approx(losses, rel=1e-9)
    torch.testing.assert_close(steps.gradients, gradients, rtol=1e-8, atol=1e-11)
    torch.testing.assert_close(steps.weights, weights, rtol=1e-6, atol=1e-7)
    assert steps.routings[0].loads.tolist() == loads.tolist()
    torch.testing.assert_close(steps.routings[0].losses, logged)


def test_the_reference_notices_a_missing_balancing_loss(runs):
    start, steps = runs["mixtral"]
    flags = BASE + MODELS["mixtral"] + " --moe-aux-loss-coeff 0"
    gradients = reference_steps(flags, start.weights, 1)[1]
    name = "layers.3.router.weight"
    assert not torch.allclose(steps.gradients[name], gradients[name], rtol=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("--fp64", 1e-12), ("--bf16", 0.02)])
def test_the_kernels_of_a_gpu_give_the_same_gradients(precision, tolerance):
    flags = TINY + MIXTRAL + EP2 + "--num-layers 1 --num-experts 32 " + precision
    cases = [Case(flags, steps=1, kernels=each) for each in (small_rounds, gpu_style_kernels)]
    plain, as_on_gpu = take_steps(2, cases)
    for name, gradient in plain.gradients.items():
        assert (as_on_gpu.gradients[name] - gradient).norm() <= tolerance * gradient.norm(), name
