"""Initial weights, keyed by name so that each rank draws its own part of the same model."""

import math
from collections.abc import Iterable

from megasel.config.model import ModelConfig
from megasel.parallel.layout import Weight
from megasel.rng.streams import fill_normal
from megasel.rng.tracker import RNGTracker

# These write into the residual stream, whose variance would otherwise grow with the depth.
RESIDUAL_WEIGHTS = (".proj.weight", ".fc2.weight")
GAINS = ("norm.weight", "gain")


def initialize(weights: Iterable[Weight], model: ModelConfig, tracker: RNGTracker) -> None:
    for weight in weights:
        is_gain = weight.name.endswith(GAINS) and not weight.is_zero_centred
        local = weight.local.fill_(1 if is_gain else 0)
        if local.dim() == 1:
            continue
        std = model.init_method_std
        if weight.name.endswith(RESIDUAL_WEIGHTS):
            std /= math.sqrt(2 * model.num_layers)
        key = tracker.key("weights", weight.name)
        # Further dimensions, which are never cut, count as more columns.
        _, columns, *further = weight.layout.shape
        depth = math.prod(further)
        for (row, column, *_), piece in weight.pieces(local):
            fill_normal(
                piece.view(len(piece), -1), key, (row, column * depth), columns * depth, std
            )
