"""Setting a chunk up to share its weights and gradients with the other data and context ranks."""

from torch import nn

from megasel.config.run import Config
from megasel.model.experts.layer import ExpertLayer
from megasel.model.gpt import GPTChunk
from megasel.parallel.fsdp import Buckets, ExpertModules, FsdpReplica, Replica, ZeroPolicy
from megasel.parallel.mesh import Mesh


def make_replica(chunk: GPTChunk, config: Config, mesh: Mesh) -> Replica:
    """Wrap `chunk` for the pipeline, and hand its weights to FSDP2 if the job uses that."""
    if mesh.fsdp is None:
        return Replica(chunk)

    layers = list(chunk.layers.values())
    part_modules: list[list[nn.Module]] = []
    if chunk.is_first:
        embedding = (chunk.words, chunk.positions)
        part_modules.append([module for module in embedding if module is not None])
    part_modules += [[layer] for layer in layers]

    buckets = Buckets(
        layer_elements=tuple(_count_weights(layer) for layer in layers),
        has_embedding=chunk.is_first,
        has_head=chunk.is_last,
        shares_table=chunk.is_first and chunk.is_last and config.model.tied_embeddings,
        policy=ZeroPolicy.for_stage(config.zero_stage, config.recompute.layers_per_replay),
    )
    experts = None
    if mesh.expert_fsdp is not None:
        numbered = enumerate(layers, start=int(chunk.is_first))
        by_part = {part: each.experts for part, each in numbered if isinstance(each, ExpertLayer)}
        experts = ExpertModules(by_part, mesh.expert_fsdp)
    dtype = chunk.context.dtype
    return FsdpReplica(
        chunk, part_modules, buckets, mesh.fsdp, dtype, config.reduces_in_bf16, experts
    )


def _count_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
