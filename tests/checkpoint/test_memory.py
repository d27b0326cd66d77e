"""Loading and saving allocate no tensor of note, so they fit wherever the model does."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megasel.checkpoint.blocks import StagingBuffer, blocks_of
from megasel.checkpoint.storage import read_blocks, read_metadata, write_blocks
from megasel.device.memory import MemoryMeter
from tests.checkpoint.runs import tensors_in
from tests.steps import PP2, SHARDED, TINY, TP2, TP4, assemble, with_trainers

WIDE = TINY + "--vocab-size 30000 --num-layers 2 "
WORDS_BYTES = 30_000 * 32 * 4
NOTHING = 1 << 10
# The ranks' lists of blocks travel as tensors.
LISTS = 256 << 10
WRITERS = {"one": (1, ""), "tp4": (4, TP4)}


def peak_of(work):
    with closing(MemoryMeter(torch.device("cpu"))) as meter, meter.record() as memory:
        work()
    return memory.peak_bytes


class Save:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, trainer, _case):
        blocks = blocks_of(trainer.owned, trainer.optimizer.moments)
        generator = torch.Generator().manual_seed(dist.get_rank())
        for block in blocks:
            block.tensor.normal_(generator=generator)
        staging = StagingBuffer(sum(block.tensor.nbytes for block in blocks), trainer.mesh.device)

        def peak(name, copy):
            return peak_of(lambda: write_blocks(self.folder / name, copy(blocks), dist.group.WORLD))

        def clones(blocks):
            return [replace(b, tensor=b.tensor.clone()) for b in blocks]

        return peak("blocking", list), peak("async", staging.copy), peak("control", clones)


class Load:
    def __init__(self, folders):
        self.folders = folders

    def __call__(self, trainer, _case):
        return [self.load(trainer, folder) for folder in self.folders]

    def load(self, trainer, folder):
        blocks = blocks_of(trainer.weights, trainer.optimizer.moments)
        peak = peak_of(lambda: read_blocks(folder, read_metadata(folder), blocks))
        return peak, [(b.key, b.shape, b.offset, b.tensor.clone()) for b in blocks]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By writer: its folder, and each rank's peaks."""
    results = {}
    for name, (ranks, layout) in WRITERS.items():
        folder = tmp_path_factory.mktemp(name)
        results[name] = folder, with_trainers(ranks, Save(folder), [WIDE + layout])[0]
    return results


@pytest.mark.parametrize("writer", WRITERS)
def test_saving_copies_no_tensor(writer, written):
    for blocking, in_background, control in written[writer][1]:
        assert max(blocking, in_background) < LISTS < WORDS_BYTES // 2 < control


@pytest.mark.parametrize(
    ("ranks", "layouts"), [(1, ["", "--fp64"]), (4, [TP4, TP2 + SHARDED, PP2 + SHARDED])]
)
def test_any_layout_loads_any_other_in_place(ranks, layouts, written):
    folders = [written["one"][0] / "blocking", written["tp4"][0] / "async"]
    results = with_trainers(ranks, Load(folders), [WIDE + layout for layout in layouts])
    for layout, by_rank in zip(layouts, results, strict=True):
        for folder, loads in zip(folders, zip(*by_rank, strict=True), strict=True):
            assert max(peak for peak, _ in loads) < NOTHING, layout
            whole = assemble(piece for _, pieces in loads for piece in pieces)
            stored = tensors_in(folder)
            assert whole.keys() == stored.keys()
            assert all(torch.equal(whole[key].float(), stored[key]) for key in stored), layout


def test_control_the_meter_sees_torchs_reader_hold_a_whole_block(written):
    folder = written["one"][0] / "blocking"
    state = sum(tensor.nbytes for tensor in tensors_in(folder).values())
    assert peak_of(lambda: tensors_in(folder)) >= state + WORDS_BYTES
