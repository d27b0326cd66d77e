"""Counting a model's parameters without allocating them."""

from math import prod

import torch

from megasel.config.run import Config
from megasel.device.compiler import eager
from megasel.device.kernels import Kernels
from megasel.model.context import ModelContext
from megasel.model.gpt import GPTChunk
from megasel.parallel.group import Group
from megasel.parallel.layout import weights_of
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.plan import Plan
from megasel.rng.tracker import RNGTracker


def count_parameters(config: Config, vocab_size: int) -> int:
    """Return the whole model's number of parameters, without the vocabulary's padding."""
    context = ModelContext.of(config, vocab_size, Group(), Group(), Kernels("cpu", eager))
    no_recomputation = RecomputeManager(Plan((), ()), RNGTracker(0))
    layers = range(config.model.num_layers)
    with torch.device("meta"):
        model = GPTChunk(context, layers, no_recomputation, is_first=True, is_last=True)
    return sum(prod(weight.layout.shape) for weight in weights_of(model))
