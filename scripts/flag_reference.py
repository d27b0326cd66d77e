"""Write docs/flags.md from the dataclasses that declare the flags."""

from pathlib import Path

from megasel.config.export import ExportConfig
from megasel.config.flag import MAX_INTEGER, flags_of
from megasel.config.parser import default_text, group_title
from megasel.config.plan import PlanConfig
from megasel.config.preprocess import PreprocessConfig
from megasel.config.run import TOTAL_LIMITS, config_groups
from megasel.config.sample import SampleConfig
from megasel.config.textfile import MAX_SETTINGS_BYTES

PAGE = Path(__file__).parent.parent / "docs" / "flags.md"
INTRODUCTION = """\
# Flags

`--help` shows the same. For Megatron's other flags, see [Coming from Megatron-LM](megatron.md).

Every command takes `--config F.toml`. Its keys are flag names without the dashes in front, a
switch is `true` or `false`, and a flag with several values takes a list. The command line wins
over the file, and of a repeated flag the last. A switch that the file turns on is turned off with
`--swiglu false`. A recompute mode on the command line replaces all of the file's recompute flags,
and a budget those that the planner cannot use. Flags are never abbreviated.\
"""


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    )


def table(group: type) -> str:
    rows = [[f"`{flag.syntax}`", default_text(flag), flag.help] for flag in flags_of(group)]
    escaped = [[cell.replace("|", "\\|").replace("*", "\\*") for cell in row] for row in rows]
    return markdown([["Flag", "Default", "Meaning"], *escaped])


def limits() -> list[str]:
    groups = [*config_groups().values(), PlanConfig, PreprocessConfig]
    sizes = [flag for group in groups for flag in flags_of(group) if (flag.at_most or 0) > 1]
    rows = [[f"`{flag.name}`", f"{flag.at_most:,}"] for flag in sizes]
    rows += [[name.capitalize(), f"{limit:,}"] for name, (limit, _) in TOTAL_LIMITS.items()]
    rows += [["Any other whole number or size", f"{MAX_INTEGER:,}"]]
    rows += [["A config, plan or hardware file", f"{MAX_SETTINGS_BYTES >> 20} MiB"]]
    return [
        "## Limits\n\nMore is refused at once. [Raw text](data.md#bad-input) has limits too.",
        markdown([["What", "At most"], *rows]),
    ]


def page() -> str:
    sections = [INTRODUCTION, "## Training"]
    for group in config_groups().values():
        sections += [f"### {group_title(group)}", table(group)]
    sections += ["## `megasel plan`\n\nAll training flags, and:", table(PlanConfig)]
    sections += ["## `megasel preprocess`\n\nThe [tokenizer's flags](#tokenizer), and:"]
    sections += [table(PreprocessConfig), "## `megasel export`", table(ExportConfig)]
    sections += ["## `megasel sample`", table(SampleConfig)]
    return "\n\n".join(sections + limits()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
