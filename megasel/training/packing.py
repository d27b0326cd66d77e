"""Packed documents: where attention and positions start again, and which tokens take no loss."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megasel.config.flag import flag_name
from megasel.config.training import LossConfig
from megasel.data.corpus import Corpus
from megasel.data.sampling.samples import Samples
from megasel.data.sources import TokenizedSource
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError

# The loss ignores a token with this label.
NO_LOSS = -1


@dataclass(frozen=True)
class Packing:
    """Applies the flags for packed documents to arrays whose last dimension is one sample."""

    flags: LossConfig
    eod: int | None
    # Labels that are this token take no loss.
    pad: int | None

    @classmethod
    def of(cls, flags: LossConfig, tokenizer: Tokenizer, is_chat: bool = False) -> "Packing":
        """Take the special tokens from `tokenizer`, and refuse flags that need one it lacks."""
        if is_chat:
            # The data has its own labels and ends. The end token closes every turn, and may be the
            # pad as well.
            return cls(flags, eod=None, pad=None)
        if flags.needing_eod and tokenizer.eod is None:
            raise UserError(
                f"{flag_name(flags.needing_eod[0])} needs an end-of-document token, and the "
                "tokenizer has none; give one that has, such as with an eos_token in its "
                "tokenizer_config.json"
            )
        masks_pad = flags.allow_ambiguous_pad_tokens or not tokenizer.pad_is_ambiguous
        return cls(flags, tokenizer.eod, tokenizer.pad if masks_pad else None)

    def notices(self, corpus: Corpus) -> Iterator[str]:
        """Yield a notice if tokenized data lacks the end token, as another tokenizer's would."""
        if not self.flags.needing_eod or self.eod is None:
            return
        for source, dataset in corpus.datasets.items():
            if not isinstance(source, TokenizedSource) or dataset.seems_to_hold(self.eod):
                continue
            if corpus.has_exact_documents(source):
                consequence = "end where its index says"
            else:
                consequence = "are not separated by attention masks or positions"
            yield (
                f"the documents of {source.name} do not end in the end-of-document token "
                f"{self.eod}, so they {consequence}; if the data has another end token, give its "
                "own tokenizer or --null-tokenizer-eod-id"
            )
            return

    def document_ends(self, samples: Samples, index: int, tokens: np.ndarray) -> np.ndarray:
        """Return, for each of the `tokens` of sample `index`, whether it ends a document."""
        exact_ends = samples.document_ends(index) if self.flags.needing_eod else None
        return tokens == self.eod if exact_ends is None else exact_ends

    def labels(self, next_tokens: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the token after each input, or `NO_LOSS` where the flags mask it.

        `ends` says which inputs end a document.
        """
        masked = next_tokens == self.pad
        if self.flags.eod_mask_loss:
            masked |= ends
        return np.where(masked, NO_LOSS, next_tokens)

    def positions(self, ends: np.ndarray) -> np.ndarray:
        """Return each input's position in its document. `ends` says which inputs end one."""
        indices = np.arange(ends.shape[-1])
        starts = np.zeros(ends.shape, np.int64)
        starts[..., 1:] = np.where(ends[..., :-1], indices[1:], 0)
        latest_start = np.maximum.accumulate(starts, axis=-1)
        return indices - latest_start
