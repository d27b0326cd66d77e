"""What --sft means for other flags: those that it turns on, and those whose defaults it changes."""

from collections.abc import Iterator
from dataclasses import replace

from megasel.config.flag import flag_name
from megasel.config.run import Config

# With these, a packed conversation has the loss that it would have alone, in any layout.
IMPLIED_BY_SFT = ("reset_attention_mask", "reset_position_ids", "calculate_per_token_loss")
DEFAULTS_WITH_SFT = {
    # A sample holds many conversations, so a small set would otherwise give only a few iterations.
    "micro_batch_size": 1,
    # From Megatron's 2**32, about 17 batches overflow, and one epoch would never learn from them.
    "initial_loss_scale": 2.0**16,
}


def with_chat_flags(config: Config) -> Config:
    """Return a command's flags with what --sft implies, before a checkpoint fills any in.

    The implied flags then count as given. The defaults do not, so a checkpoint's values win.
    """
    if not config.data.sft:
        return config
    values = dict.fromkeys(IMPLIED_BY_SFT, True) | DEFAULTS_WITH_SFT
    left_out = {name: value for name, value in values.items() if name not in config.given}
    return replace(config.with_flag_values(left_out), given=config.given | set(IMPLIED_BY_SFT))


def chat_problems(config: Config) -> Iterator[str]:
    for name in IMPLIED_BY_SFT:
        if config.data.sft and not getattr(config.loss, name):
            yield f"--sft always has {flag_name(name)}; do not turn it off"
