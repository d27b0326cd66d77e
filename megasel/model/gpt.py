"""The GPT, as the chunk of it that one pipeline stage runs."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasel.model.context import ModelContext
from megasel.model.dropout import HiddenDropout
from megasel.model.experts.layer import ExpertLayer
from megasel.model.experts.router import Router
from megasel.model.layer import ParallelTransformerLayer
from megasel.model.microbatch import Microbatch
from megasel.model.norms import make_norm
from megasel.model.rotary import Rotary
from megasel.parallel.vocabulary import VocabParallelTable
from megasel.recompute.manager import RecomputeManager
from megasel.recompute.tape import Tape

# With tied embeddings, the first and the last chunk both have a weight of this name.
WORDS = "words.weight"
# The layer index under which the embedding draws its dropout.
EMBEDDING_LAYER = -1


class GPTChunk(nn.Module):
    """Consecutive layers. The first chunk also has the embedding, and the last one the loss."""

    def __init__(
        self,
        context: ModelContext,
        layers: Sequence[int],
        recompute: RecomputeManager,
        is_first: bool,
        is_last: bool,
    ) -> None:
        super().__init__()
        model = context.model
        self.context = context
        self.recompute = recompute
        self.is_first = is_first
        self.is_last = is_last
        new_table = partial(
            VocabParallelTable,
            context.vocab_size,
            model.hidden_size,
            model.make_vocab_size_divisible_by,
            context.parallel,
            context.kernels,
        )
        if is_first or (is_last and model.tied_embeddings):
            self.words = new_table()
        self.positions = None
        if is_first and not model.rotary_size:
            shape = (model.max_positions, model.hidden_size)
            self.positions = nn.ParameterDict({"weight": torch.empty(shape)})
        self.dropout = HiddenDropout(context)
        self.layers = nn.ModuleDict()
        # Layers with the same rotary base share one table.
        rotary_with_base = cache(partial(Rotary, context))
        for index in layers:
            has_window = _setting_of(model.windowed_layers, index)
            rotary = None
            if _setting_of(model.rotated_layers, index):
                rotary = rotary_with_base(model.window_rotary_base if has_window else None)
            has_experts = _setting_of(model.expert_layers, index)
            layer = ExpertLayer if has_experts else ParallelTransformerLayer
            self.layers[str(index)] = layer(
                context, index, recompute, rotary, model.window if has_window else None
            )
        if is_last:
            self.final_norm = make_norm(context)
            if not model.tied_embeddings:
                self.output = new_table()

    def forward(
        self, hidden: Tensor | None, batch: Microbatch, call: Callable[..., Tensor] = operator.call
    ) -> Tensor:
        """Return the hidden states for the next chunk, or in the last chunk the loss.

        `hidden` is None for the first chunk. The embedding, each layer and the loss run through
        `call`, so that data parallelism can fetch their weights first.
        """
        # Recomputation is for the layers; the ends of the model run on a plain tape.
        tape = self.recompute.labelled(Tape(self.recompute.tracker, EMBEDDING_LAYER))
        if hidden is None:
            hidden = call(self.embed, tape, batch)
        for layer in self.layers.values():
            hidden = call(layer, hidden, batch)
        self.recompute.count_kept()
        return call(self.loss, tape, hidden, batch) if self.is_last else hidden

    def embed(self, tape: Tape, batch: Microbatch) -> Tensor:
        hidden = tape.op("embedding", partial(self._look_up, batch))
        return self.dropout.apply(tape, "embedding", hidden, batch, self.training)

    def _look_up(self, batch: Microbatch) -> Tensor:
        assert batch.tokens is not None
        model = self.context.model
        hidden = self.words.embed(batch.tokens, model.embedding_padding_idx)
        if model.embedding_multiplier != 1:
            hidden = hidden * model.embedding_multiplier
        if self.positions is None:
            return hidden
        own_tokens = self.context.own_token_indices(hidden.device)
        if batch.positions is None:
            held = self.context.held_positions
            positions = own_tokens % len(held) + held.start
        else:
            positions = batch.positions[own_tokens]
        return hidden + F.embedding(positions, self.positions["weight"])

    def loss(self, tape: Tape, hidden: Tensor, batch: Microbatch) -> Tensor:
        assert batch.labels is not None
        table = self.words if self.context.model.tied_embeddings else self.output
        hidden = tape.op("output.norm", self.final_norm, hidden)
        z_weight = self.context.loss.z_loss_weight
        loss = partial(
            table.loss,
            labels=batch.labels,
            loss_weight=batch.loss_weight,
            z_weight=z_weight,
            labelled=batch.labelled,
        )
        return tape.op("output.loss", loss, hidden)

    def allocate(self, device: torch.device) -> None:
        """Give a chunk that was built on the meta device its memory, uninitialised."""
        self.to_empty(device=device)
        for module in self.modules():
            if isinstance(module, Rotary | Router):
                module.allocate(device)


def _setting_of(by_layer: tuple[bool, ...], index: int) -> bool:
    """Return one layer's setting.

    If all layers have the same setting, the index must stay unused. `megasel.costs.parts` tests
    for that, and then checks and traces only one layer.
    """
    if len(set(by_layer)) == 1:
        return by_layer[0]
    return by_layer[index]
