"""Several fields, and any rank's failure, travel in one gather."""

import pytest

from megasel.errors import UserError
from megasel.parallel.step_gather import StepGather
from tests.steps import TINY, with_trainers


def gather_twice(trainer, _case):
    rank = trainer.mesh.world.rank
    gather = StepGather(trainer.mesh)
    pair = gather.add_field(lambda: [10 + rank, 20 + rank])
    flag = gather.add_field(lambda: [rank == 1])
    assert not flag.any_nonzero

    numbers = gather.take([rank])
    assert numbers.flatten().tolist() == [0, 1]
    assert pair.by_rank.tolist() == [[[[10, 20]], [[11, 21]]]]
    assert flag.any_nonzero

    with gather.failing_later():
        if rank == 1:
            raise UserError("the disk is full")
    with pytest.raises(UserError) as raised:
        gather.take()
    return str(raised.value)


def test_each_field_gets_its_own_numbers_and_one_ranks_failure_reaches_all():
    assert with_trainers(2, gather_twice, [TINY]) == [("the disk is full",) * 2]
