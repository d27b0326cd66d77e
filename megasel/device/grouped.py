"""Matmuls in which each group of rows has a matrix of its own, as the rows of each expert do.

What they allocate follows from the shapes, and does not depend on the sizes of the groups.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megasel.device.matmul import add_product

# torch's kernel takes only widths that are a multiple of this many bytes.
ALIGNMENT_BYTES = 16
# It also takes at most this many groups.
MOST_GROUPS = 1023
# That kernel cannot add to fp32, so its products need a buffer. To keep it small, the groups
# are divided into this many batches.
PRODUCT_BATCHES = 4


class RowGroups(NamedTuple):
    """Consecutive runs of a matrix's rows. Any rows after the last group are unused."""

    sizes: list[int]
    # Where each group ends, on the device and in int32.
    ends: Tensor

    @property
    def bounds(self) -> list[int]:
        """Where each group starts, and where the last one ends."""
        return list(accumulate(self.sizes, initial=0))

    def with_rows(self) -> Iterator[tuple[int, slice]]:
        """Yield the index and the rows of each group that is not empty."""
        for index, (start, size) in enumerate(zip(self.bounds, self.sizes, strict=False)):
            if size:
                yield index, slice(start, start + size)

    def zero_unused(self, matrix: Tensor) -> None:
        """Clear the rows after the last group, so that a replay gives the same bits there too."""
        used = sum(self.sizes)
        if used < len(matrix):
            matrix[used:].zero_()


class GroupedMatmuls:
    """Uses one kernel for all groups where torch has one, and else a matmul for each group."""

    def __init__(self, has_kernel: bool = False) -> None:
        """`has_kernel` says whether the GPU has it. If not, torch would wait for the device."""
        self.has_kernel = has_kernel

    def multiply(self, rows: Tensor, matrices: Tensor, groups: RowGroups) -> Tensor:
        """Return each group's rows times its matrix, with zeros in the unused rows."""
        if self._suits_kernel(rows, matrices):
            product = self.with_kernel(rows, matrices, groups)
        else:
            product = rows.new_empty(len(rows), matrices.shape[2])
            for index, own in groups.with_rows():
                torch.mm(rows[own], matrices[index], out=product[own])
        groups.zero_unused(product)
        return product

    def with_kernel(self, rows: Tensor, matrices: Tensor, groups: RowGroups) -> Tensor:
        """Call torch's kernel for `multiply`. It leaves the unused rows unwritten."""
        return F.grouped_mm(rows, matrices, offs=groups.ends)

    def add_products(self, totals: Tensor, left: Tensor, right: Tensor, groups: RowGroups) -> None:
        """Do `totals[g] += left[rows].T @ right[rows]` for the rows of each group g."""
        if self._suits_kernel(left, totals):
            _add_products_in_batches(totals, left, right, groups)
            return
        if not left.is_cuda:
            # `add_product` would widen each group alone, in memory that depends on the group.
            left = left.to(totals.dtype)
            right = right.to(totals.dtype)
        for index, own in groups.with_rows():
            add_product(totals[index], left[own], right[own], is_first=False)

    def _suits_kernel(self, rows: Tensor, matrices: Tensor) -> bool:
        group_count, *widths = matrices.shape
        is_aligned = all(width * rows.itemsize % ALIGNMENT_BYTES == 0 for width in widths)
        has_suitable_shape = is_aligned and group_count <= MOST_GROUPS
        return self.has_kernel and rows.dtype == torch.bfloat16 and has_suitable_shape


def _add_products_in_batches(
    totals: Tensor, left: Tensor, right: Tensor, groups: RowGroups
) -> None:
    """Do what `add_products` does with torch's kernel, for only the groups that have rows."""
    used = [index for index, _ in groups.with_rows()]
    if not used:
        return
    bounds = groups.bounds
    batch_size = -(-len(totals) // PRODUCT_BATCHES)
    for first in range(used[0], used[-1] + 1, batch_size):
        stop = min(first + batch_size, used[-1] + 1)
        rows = slice(bounds[first], bounds[stop])
        if rows.start == rows.stop:
            continue
        ends = groups.ends[first:stop] - rows.start
        products = F.grouped_mm(left[rows].t(), right[rows], offs=ends)
        for index in range(first, stop):
            if not groups.sizes[index]:
                products[index - first].zero_()  # Some GPUs leave an empty group unwritten.
        totals[first:stop].add_(products)
        del products
