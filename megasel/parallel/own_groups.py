"""Making process groups in which only their members take part."""

import warnings
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from megasel.parallel.group import Group


@dataclass(frozen=True)
class OwnGroups:
    """Every rank must make the same number of calls, in the same order.

    torch names such a group after its ranks and the number of groups that the caller has so far.
    Members whose counts differ would wait for each other under different names.
    """

    device: torch.device
    timeout: timedelta

    def join(self, ranks: list[int], high_priority: bool = False) -> Group:
        """The group of `ranks`, which ascend and include this one."""
        options, device = None, None
        if self.device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=high_priority)
            # NCCL then connects at once, and one communicator serves batched and single transfers.
            device = self.device
        with warnings.catch_warnings():
            # torch warns that `timeout` replaces the options' default, which is what we want.
            warnings.filterwarnings("ignore", "backend_options._timeout")
            handle = dist.new_group(
                ranks,
                timeout=self.timeout,
                pg_options=options,
                use_local_synchronization=True,
                device_id=device,
            )
        return Group(len(ranks), ranks.index(dist.get_rank()), handle)

    def sit_out(self) -> Group:
        """Call where other ranks join a group, to keep the counts equal."""
        alone = [dist.get_rank()]
        dist.new_group(alone, timeout=self.timeout, backend="gloo", use_local_synchronization=True)
        return Group()
