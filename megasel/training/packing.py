"""Packed documents: where attention and positions start again, and which tokens take no loss."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from megasel.config.flag import flag_name
from megasel.config.loss import LossConfig
from megasel.data.indexed import IndexedDataset
from megasel.data.sources import Source
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError

NO_LOSS = -1
DOCUMENTS_TO_CHECK = 1000


@dataclass(frozen=True)
class Packing:
    """Its methods take arrays whose last dimension is a sample."""

    flags: LossConfig
    eod: int | None
    pad: int | None

    @classmethod
    def of(cls, flags: LossConfig, tokenizer: Tokenizer) -> "Packing":
        if flags.needing_eod and tokenizer.eod is None:
            raise UserError(
                f"{flag_name(flags.needing_eod[0])} needs an end-of-document token, and the "
                "tokenizer has none; give one that has, such as with an eos_token in its "
                "tokenizer_config.json"
            )
        masks_pad = flags.allow_ambiguous_pad_tokens or not tokenizer.pad_is_ambiguous
        return cls(flags, tokenizer.eod, tokenizer.pad if masks_pad else None)

    def notices(self, datasets: Mapping[Source, IndexedDataset]) -> Iterator[str]:
        """Without end tokens in the data, the flags would silently do nothing."""
        for source, dataset in datasets.items() if self.flags.needing_eod else ():
            ends = dataset.document_boundaries[1 : DOCUMENTS_TO_CHECK + 1].tolist()
            last = (dataset[end - 1][-1:] for end in ends if end)
            if not any(self.eod in token for token in last):
                yield (
                    f"the first documents of {source.name} do not end in the end-of-document token "
                    f"{self.eod}, which {flag_name(self.flags.needing_eod[0])} looks for; give the "
                    "data's own tokenizer, or preprocess it with --append-eod"
                )
                return

    def labels(self, inputs: np.ndarray, following: np.ndarray) -> np.ndarray:
        masked = following == self.pad
        if self.flags.eod_mask_loss:
            masked |= inputs == self.eod
        return np.where(masked, NO_LOSS, following)

    def positions(self, inputs: np.ndarray) -> np.ndarray:
        """Each token's place in its document. The end token is the document's last."""
        places, starts = np.arange(inputs.shape[-1]), np.zeros_like(inputs)
        starts[..., 1:] = np.where(inputs[..., :-1] == self.eod, places[1:], 0)
        return places - np.maximum.accumulate(starts, -1)
