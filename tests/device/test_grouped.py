"""Grouped matmuls stay within what torch's CUDA kernel takes."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from megasel.device.grouped import GroupedMatmuls, RowGroups


@pytest.mark.parametrize(("count", "uses_kernel"), [(1023, True), (1024, False)])
def test_the_kernel_never_gets_more_groups_than_it_takes(count, uses_kernel):
    rows = torch.randint(-2, 3, (count, 8)).bfloat16()
    matrices = torch.randint(-2, 3, (count, 8, 8)).bfloat16()
    groups = RowGroups([1] * count, torch.arange(1, count + 1, dtype=torch.int32))
    with patch.object(F, "grouped_mm", side_effect=F.grouped_mm) as kernel:
        product = GroupedMatmuls(has_kernel=True).multiply(rows, matrices, groups)
    assert kernel.called == uses_kernel
    assert torch.equal(product, torch.bmm(rows[:, None], matrices)[:, 0])
