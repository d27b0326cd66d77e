"""Flags for packed documents and the loss."""

from dataclasses import dataclass

from megasel.config.flag import flag


@dataclass(frozen=True)
class LossConfig:
    """Packed documents and the loss."""

    reset_attention_mask: bool = flag(False, "Let no token attend to an earlier document.")
    reset_position_ids: bool = flag(False, "Count positions from each document's start.")
    eod_mask_loss: bool = flag(False, "Take no loss where the input is the end-of-document token.")
    allow_ambiguous_pad_tokens: bool = flag(
        False, "Take no loss on the pad token even if it is also another special token."
    )
    calculate_per_token_loss: bool = flag(
        False,
        "Average the loss over the global batch's unmasked tokens. Default: the mean of the "
        "microbatches' means.",
    )
    z_loss_weight: float = flag(
        0.0, "Add this times the square of the softmax's log-normalizer to the loss.", at_least=0
    )

    @property
    def finds_documents(self) -> bool:
        return self.reset_attention_mask or self.reset_position_ids

    @property
    def needing_eod(self) -> list[str]:
        """The fields that are set, of those that look for the end-of-document token."""
        names = "reset_attention_mask", "reset_position_ids", "eod_mask_loss"
        return [name for name in names if getattr(self, name)]
