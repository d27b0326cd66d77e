"""What `megasel plan` learns while it reads the flags, and must pass on in its answer.

The command needs this before it imports torch.
"""

from dataclasses import dataclass, field
from typing import Literal

# Where a setting's value comes from. "given" means the command line or a config file.
Source = Literal["given", "model", "checkpoint", "tokenizer", "hardware", "search"]
# Where it comes from if nothing chose it. The answer points these settings out.
Unchosen = Literal["default", "guess"]


@dataclass
class Findings:
    """The facts about a job that its `Config` does not hold."""

    # Whether --load holds a checkpoint.
    has_checkpoint: bool = False
    vocabulary_source: Source | Unchosen = "default"
    # Why training would refuse these flags on any machine.
    refusals: list[str] = field(default_factory=list)
    # Why it would stop on this machine. A run is often planned far from the cluster with its files.
    missing_here: list[str] = field(default_factory=list)
