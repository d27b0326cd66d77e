"""Packed documents: where attention and positions start again, and which tokens take no loss."""

from dataclasses import dataclass, field

import numpy as np

from megasel.config.flag import flag_name
from megasel.config.loss import LossConfig
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError

NO_LOSS = -1


@dataclass(frozen=True)
class Packing:
    """Its methods take arrays whose last dimension is a sample."""

    flags: LossConfig = field(default_factory=LossConfig)
    eod: int | None = None
    pad: int | None = None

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
