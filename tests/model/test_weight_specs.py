"""What each weight declares of itself, and what initialisation and the optimizer make of that."""

import pytest
import torch
from torch import nn

from megasel.config.reading import parse_config
from megasel.device.kernels import Kernels
from megasel.model.context import ModelContext
from megasel.model.gpt import GPTChunk
from megasel.model.weights import initialize
from megasel.parallel.group import Group
from megasel.parallel.layout import Init, Layout, Role, ShardedModule, WeightSpec, weights_of
from megasel.rng.tracker import RNGTracker
from megasel.training.optimizer import Optimizer
from tests.ranks import words
from tests.steps import TINY

pytestmark = pytest.mark.quick


def specs_of(flags):
    config = parse_config(words(f"{TINY} --untie-embeddings-and-output-weights {flags}"))
    context = ModelContext.of(config, 101, Group(), Group(), Kernels())
    chunk = GPTChunk(context, [0], None, is_first=True, is_last=True)
    return {weight.name: weight.spec for weight in weights_of(chunk)}


def test_the_gpts_weights_follow_megatrons_rules():
    specs = specs_of("")

    def names_with(**facts):
        return {name for name, spec in specs.items() if facts.items() <= vars(spec).items()}

    tables = {"words.weight", "output.weight"}
    residual = {"layers.0.proj.weight", "layers.0.fc2.weight"}
    others = {"positions.weight", "layers.0.qkv.weight", "layers.0.fc1.weight"}
    gains = {"layers.0.attn_norm.weight", "layers.0.mlp_norm.weight", "final_norm.weight"}
    assert names_with(role=Role.WORD_TABLE) == tables
    assert names_with(init=Init.RESIDUAL_NORMAL) == residual
    assert names_with(init=Init.NORMAL) == tables | others
    assert names_with(init=Init.ONES) == gains
    assert names_with(decays=True) == tables | residual | others
    assert specs_of("--apply-layernorm-1p")["final_norm.weight"].init is Init.ZEROS


class Declaring(ShardedModule):
    """Both declared weights go against what their names and shapes would suggest."""

    def __init__(self):
        super().__init__()
        self.matrix = self.add_parameter("matrix", Layout((2, 2)), WeightSpec(Init.ONES))
        spec = WeightSpec(Init.ONES, decays=True, role=Role.WORD_TABLE)
        self.bias = self.add_parameter("bias", Layout((2,)), spec)
        self.gain = nn.Parameter(torch.empty(2))


def test_a_declared_spec_wins_over_the_weights_name_and_shape():
    config = parse_config(words(TINY + "--weight-decay 0.5"))
    module = Declaring()
    weights = weights_of(module)
    initialize(weights, config.model, RNGTracker(0))
    optimizer = Optimizer(weights, config.optimizer, True, None)
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step(0, lr=0.1, decoupled_lr=0.5, gradient_factor=1)
    assert module.matrix.tolist() == [[1, 1], [1, 1]]
    assert module.bias.tolist() == [0.75, 0.75]
    assert module.gain.tolist() == [1, 1]
