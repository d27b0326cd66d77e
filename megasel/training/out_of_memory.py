"""Turning a failed allocation into one message with remedies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megasel.errors import UserError

# A failed allocation has no exception type of its own everywhere, so it is known by these words.
OUT_OF_MEMORY_PHRASES = (
    "can't allocate",  # The CPU allocator says this.
    "out of memory",  # CUDA's allocator, the driver and NCCL say this.
    "_ALLOC_FAILED",  # cuBLAS and cuDNN say this.
)
QUOTED_SENTENCES = 3


@contextmanager
def explaining_out_of_memory(rank: int, advice: Callable[[], str] | None = None) -> Iterator[None]:
    """Raise a failed allocation in the block as a UserError.

    `advice` returns the flags that would help. There is none until the model's size is known.
    """
    try:
        yield
    except RuntimeError as error:
        if not any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES):
            raise
        detail = ". ".join(str(error).split(". ")[:QUOTED_SENTENCES])
        remedies = f"{advice()}. " if advice else ""
        raise UserError(
            f"rank {rank} ran out of memory ({detail}). {remedies}Is another process using the "
            "device? `megasel plan` with the same flags shows what each stage holds"
        ) from None
