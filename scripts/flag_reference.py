"""Write docs/flags.md from the dataclasses that declare the flags."""

from pathlib import Path

from megasel.config.commands import ExportConfig, PlanConfig, PreprocessConfig, SampleConfig
from megasel.config.flag import flags_of
from megasel.config.parser import group_title
from megasel.config.run import TOTAL_LIMITS, config_groups
from megasel.config.textfile import MAX_SETTINGS_BYTES
from megasel.sizes import MAX_INTEGER

PAGE = Path(__file__).parent.parent / "docs" / "flags.md"
INTRODUCTION = """\
# Flags

This page lists every flag, with the text that `--help` prints. A flag's name cannot be
abbreviated. For the flags of Megatron that are not listed here, see
[Coming from Megatron-LM](megatron.md).

If a flag is repeated, the last one counts, so `--data-path a --data-path b` trains on `b` alone.
Give a list once, with all of its values. `megasel preprocess` refuses a repeated list.

## Config files

Every command takes `--config FILE`, which reads flags from a TOML file. The keys are flag names
without the leading dashes. A switch is `true` or `false`, and a flag with several values takes a
list.

```toml
num-layers = 12
swiglu = true
data-path = [0.7, "web", 0.3, "books"]
```

The command line wins over the file. To turn off a switch that the file turns on, give it `false`,
as in `--swiglu false`.

Recomputation flags are overruled together. A recompute mode on the command line replaces the
file's mode and budgets. A budget on the command line replaces those of the file's recompute flags
that the planner cannot use.\
"""


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def flag_table(group: type) -> str:
    """Return a table of the flags that the dataclass `group` declares."""
    rows = []
    for flag in flags_of(group):
        cells = [f"`{flag.syntax}`", flag.default_text, flag.help]
        rows.append([cell.replace("|", "\\|").replace("*", "\\*") for cell in cells])
    return markdown_table(["Flag", "Default", "Meaning"], rows)


def limit_table() -> str:
    """Return a table of the upper limits on sizes. Fractions, whose limit is 1, are left out."""
    rows = []
    for group in (*config_groups().values(), PlanConfig, PreprocessConfig):
        for flag in flags_of(group):
            if flag.at_most is not None and flag.at_most > 1:
                rows.append([f"`{flag.name}`", f"{flag.at_most:,}"])
    for name, limit in TOTAL_LIMITS.items():
        rows.append([name.capitalize(), f"{limit.maximum:,}"])
    rows.append(["Any other whole number or size", f"{MAX_INTEGER:,}"])
    rows.append(["A config, plan or hardware file", f"{MAX_SETTINGS_BYTES >> 20} MiB"])
    return markdown_table(["What", "At most"], rows)


def page() -> str:
    """Return the text of docs/flags.md."""
    paragraphs = [INTRODUCTION, "## Training"]
    for group in config_groups().values():
        paragraphs += [f"### {group_title(group)}", flag_table(group)]
    paragraphs += [
        "## `megasel plan`",
        "This command takes all the training flags, and these.",
        flag_table(PlanConfig),
        "## `megasel preprocess`",
        "This command takes the [tokenizer's flags](#tokenizer), and these.",
        flag_table(PreprocessConfig),
        "## `megasel export`",
        flag_table(ExportConfig),
        "## `megasel sample`",
        flag_table(SampleConfig),
        "## Limits",
        "A value above its limit is refused before any work starts. "
        "[Raw text](data.md#bad-input) has limits too.",
        limit_table(),
    ]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
