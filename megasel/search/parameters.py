"""Counting a model's parameters without allocating them."""

from math import prod
from typing import NamedTuple

import torch

from megasel.config.run import Config
from megasel.device.compiler import eager
from megasel.device.kernels import Kernels
from megasel.model.context import ModelContext
from megasel.model.flops import unchosen_parameters
from megasel.model.gpt import GPTChunk
from megasel.parallel.group import Group
from megasel.parallel.layout import Role, weights_of
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import Plan
from megasel.rng.tracker import RNGTracker


class Parameters(NamedTuple):
    """The whole model's numbers of parameters, without the vocabulary's padding."""

    total: int
    # Those in the experts that a router chooses from.
    in_experts: int
    # All but those in the experts that a token does not choose.
    active: int


def count_parameters(config: Config, vocab_size: int) -> Parameters:
    """Count the parameters of the model that `config` describes."""
    context = ModelContext.of(config, vocab_size, Group(), Group(), Kernels("cpu", eager))
    no_recomputation = RecomputeManager(Plan((), ()), RNGTracker(0))
    layers = range(config.model.num_layers)
    with torch.device("meta"):
        model = GPTChunk(context, layers, no_recomputation, is_first=True, is_last=True)
    weights = weights_of(model)
    total = sum(prod(each.layout.shape) for each in weights)
    in_experts = sum(prod(each.layout.shape) for each in weights if each.spec.role is Role.EXPERT)
    return Parameters(total, in_experts, active=total - unchosen_parameters(config.model))
