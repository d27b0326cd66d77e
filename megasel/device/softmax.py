"""A softmax in two halves that works in the logits' own memory, for sliced losses."""

from torch import Tensor

from megasel.device.matmul import widened


def softmax_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest logit, and its sum of exp(logit - largest).

    16-bit logits stay as they are. Wider ones are overwritten with those exponentials.
    """
    wide = widened(logits)
    largest = wide.amax(1, keepdim=True)
    return largest[:, 0], wide.sub_(largest).exp_().sum(1)


def write_softmax(logits: Tensor, largest: Tensor, factor: Tensor) -> tuple[()]:
    """Write exp(logit - largest) * factor over what `softmax_terms` has left in `logits`.

    It returns an empty tuple, since `Kernels.fuse` needs a tensor or a tuple of them.
    """
    if logits.dtype.itemsize == 2:
        logits.copy_(logits.float().sub_(largest).exp_().mul_(factor))
    else:
        logits.mul_(factor)
    return ()
