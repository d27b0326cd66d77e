"""A job measures its slowest link between pipeline stages."""

import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from megasel.pipeline.transfers import transfer_seconds
from tests.steps import TINY, with_trainers

DELAY_SECONDS = 0.02


def measure_with_a_slow_last_stage(trainer, _case):
    mesh, start = trainer.mesh, dist.batch_isend_irecv

    def start_late(transfers):
        time.sleep(DELAY_SECONDS * (mesh.pp.rank == mesh.pp.size - 1))
        return start(transfers)

    with patch.object(dist, "batch_isend_irecv", start_late):
        return transfer_seconds(mesh, (16, 8), torch.float32)


@pytest.mark.parametrize("stages", [2, 3])
def test_all_ranks_learn_of_the_slowest_link(stages):
    flags = f"{TINY} --num-layers 3 --pipeline-model-parallel-size {stages}"
    (by_rank,) = with_trainers(stages, measure_with_a_slow_last_stage, [flags])
    assert len(set(by_rank)) == 1
    assert by_rank[0] >= DELAY_SECONDS
