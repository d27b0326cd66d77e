"""What the routers have done in an iteration, over all ranks, and the update of their biases."""

from collections.abc import Iterable

import numpy as np
import torch

from megasel.config.run import Config
from megasel.model.experts.layer import ExpertLayer
from megasel.model.gpt import GPTChunk
from megasel.parallel.mesh import Mesh
from megasel.reporting.records import Routing


class Routers:
    """The routers of one rank. It has none if its stage has no experts, but still takes part."""

    def __init__(self, chunks: Iterable[GPTChunk], config: Config, mesh: Mesh) -> None:
        self._config = config
        self._mesh = mesh
        self._layers = np.flatnonzero(config.model.expert_layers).tolist()
        layers = [layer for chunk in chunks for layer in chunk.layers.values()]
        # Each router is listed under its row in `Routing`.
        self._routers = {
            self._layers.index(layer.index): layer.router
            for layer in layers
            if isinstance(layer, ExpertLayer)
        }

    def collect(self, microbatches: int) -> Routing | None:
        """Add up and clear all ranks' tallies. Every rank must call this after its passes."""
        if not self._layers:
            return None
        experts = self._config.model.num_experts
        names = list(self._config.loss.router_losses)
        shape = (len(self._layers), experts + len(names))
        table = torch.zeros(shape, dtype=torch.float64, device=self._mesh.device)
        for row, router in self._routers.items():
            table[row] = torch.cat([router.tally.load, router.tally.losses])
            router.tally.clear()
        totals = self._mesh.world.all_reduce(table)().cpu().numpy().copy()
        losses = totals[:, experts:] / (microbatches * self._config.dp)
        loads = totals[:, :experts].astype(np.int64)
        return Routing(self._layers, loads, dict(zip(names, losses.T, strict=True)))

    def update_biases(self, routing: Routing | None) -> None:
        """Move each expert's bias one step towards an even load, if the model has such biases."""
        if routing is None or not self._config.model.moe_router_enable_expert_bias:
            return
        directions = np.sign(routing.loads.mean(1, keepdims=True) - routing.loads)
        steps = torch.from_numpy(self._config.loss.moe_router_bias_update_rate * directions)
        steps = steps.to(self._mesh.device, non_blocking=True)
        for row, router in self._routers.items():
            assert router.bias is not None
            router.bias += steps[row].to(router.bias.dtype)
