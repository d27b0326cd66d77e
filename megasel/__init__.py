"""A Megatron-style GPT trainer with profile-guided selective activation recomputation.

The public interface is the command line, the files it writes, `megasel.pretrain.main` and
`megasel.selective_recompute`. Every other module is internal.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from megasel.recompute.capture.handle import SelectiveRecompute

__version__ = "0.1.0"
__all__ = ["__version__", "selective_recompute"]


def selective_recompute(
    model: "nn.Module",
    activation_budget: float | None = None,
    *,
    memory_budget: int | str | None = None,
    blocks: "type[nn.Module] | Iterable[nn.Module] | None" = None,
    verify: bool = False,
    exact: bool = True,
    lazy_logits: bool = True,
) -> "SelectiveRecompute":
    """Make `model` use less memory, by recomputing its cheapest activations during backward.

    The loss and the gradients do not change, and each block's Python still runs only once. The
    first step recomputes as much as it can, and later steps keep as much as the budget allows.
    If transformers' gradient checkpointing is on, megasel takes its place.

    Args:
        model: The model. It is changed in place, until `remove()` is called on the result.
        activation_budget: The blocks keep at most this fraction of the bytes that they keep without
            megasel. The default is 0.4, unless `memory_budget` is given.
        memory_budget: The process's tensors on the device stay under this size. Give a string such
            as "70GiB", a number of bytes, or "auto" for what the device has free.
        blocks: The modules to plan for, or their class. The default is the model's layers.
        verify: Whether to compare every recomputed tensor with the one from the forward pass. This
            is slow on a GPU.
        exact: With False, megasel may also work through the tokens in slices, in the output layer
            and in parts such as the MLPs. That saves more, and changes the order of some sums.
        lazy_logits: With False, the output layer returns a plain tensor, and the loss takes the
            memory that it does without megasel. This is for a loss that is compiled or in C++.

    Returns:
        A handle. Printing it shows what is recomputed, the bytes saved and the time that it costs,
        and under a memory budget the measured peak.
    """
    # This import is late because it loads torch, which takes seconds.
    from megasel.recompute.capture.handle import SelectiveRecompute

    return SelectiveRecompute(
        model, activation_budget, memory_budget, blocks, verify, exact, lazy_logits
    )
