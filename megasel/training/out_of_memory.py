"""Turning a failed allocation into one message with remedies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megasel.errors import UserError

# From the CPU allocator; from CUDA's, the driver and NCCL; and from cuBLAS and cuDNN.
OUT_OF_MEMORY = ("can't allocate", "out of memory", "_ALLOC_FAILED")


@contextmanager
def explaining_out_of_memory(rank: int, advice: Callable[[], str] | None = None) -> Iterator[None]:
    """There is no `advice` until the model's size is known."""
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in OUT_OF_MEMORY):
            raise
        detail = ". ".join(str(error).split(". ")[:3])
        remedies = f"{advice()}. " if advice else ""
        raise UserError(
            f"rank {rank} ran out of memory ({detail}). {remedies}Is another process using the "
            "device? `megasel plan` with the same flags shows what each stage holds"
        ) from None
