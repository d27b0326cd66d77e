"""Plans for saving and loading blocks. Distributed Checkpoint works out the resharding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultSavePlanner,
    Metadata,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megasel.checkpoint.blocks import Block


def _by_index(blocks: Sequence[Block]) -> dict[MetadataIndex, Block]:
    return {MetadataIndex(block.key, block.offset): block for block in blocks}


def _chunk(block: Block) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(block.offset), block.tensor.shape)


class BlockSavePlanner(DefaultSavePlanner):
    """Over all ranks, the blocks must hold every element exactly once."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks = _by_index(blocks)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, block in self._blocks.items():
            properties = TensorProperties(block.tensor.dtype)
            data = TensorWriteData(_chunk(block), properties, torch.Size(block.shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        plans, metadata = create_default_global_save_plan(all_plans)
        for key, whole in metadata.state_dict_metadata.items():
            assert isinstance(whole, TensorStorageMetadata)
            held = sum(chunk.sizes.numel() for chunk in whole.chunks)
            assert held == whole.size.numel(), f"the ranks hold {held} elements of {key}"
        return plans, metadata

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        tensor = self._blocks[write_item.index].tensor
        # The writer would clone a view, and keep the clone to the end. Through NumPy the same
        # memory becomes a storage of its own.
        return torch.from_numpy(tensor.numpy()) if tensor.is_cpu else tensor


class Read(NamedTuple):
    """`target` gets the part at `offset` of the stored block `source`."""

    source: MetadataIndex
    offset: Sequence[int]
    target: Tensor


def plan_reads(blocks: Sequence[Block], metadata: Metadata) -> Iterator[Read]:
    """Raises ValueError unless the reads fill all of `blocks`."""
    by_key, by_index = defaultdict(list), _by_index(blocks)
    for block in by_index.values():
        by_key[block.key].append(block)
    for key, own in by_key.items():
        stored, shape = metadata.state_dict_metadata.get(key), own[0].shape
        if not isinstance(stored, TensorStorageMetadata) or stored.size != shape:
            raise ValueError(f"it has no tensor {key} of shape {list(shape)}")
        items = create_read_items_for_chunk_list(key, stored, [_chunk(b) for b in own])
        if sum(item.lengths.numel() for item in items) != sum(b.tensor.numel() for b in own):
            raise ValueError(f"it has only a part of {key}")
        for item in items:
            spans = zip(item.dest_offsets, item.lengths, strict=True)
            part = tuple(slice(at, at + length) for at, length in spans)
            target = by_index[item.dest_index].tensor[part]
            yield Read(item.storage_index, item.storage_offsets, target)
