"""The flags of the commands besides training: `plan`, `preprocess`, `export` and `sample`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megasel.config.data import (
    CHAT_DATE_HELP,
    CHAT_TEMPLATE_HELP,
    SKIP_BAD_LINES_HELP,
    TEXT_DOCUMENTS_HELP,
    TextDocuments,
    TokenizerConfig,
    parse_date,
)
from megasel.config.flag import flag
from megasel.config.parser import Parsed
from megasel.errors import raise_problems
from megasel.sizes import parse_size

ExportDtype = Literal["float32", "bfloat16", "float16"]


# megasel plan


@dataclass(frozen=True)
class PlanConfig:
    """Planning.

    `megasel plan` takes these flags as well as all those of training.
    """

    world_size: int | None = flag(
        None, "Ranks in the job. Default: TP x CP x PP.", at_least=1, at_most=2**22
    )
    hardware: str | None = flag(
        None,
        "A100, A100-40GB, H100, H200, B200, MI300X, RTX 3090, RTX 4090, RTX 5090, A10, A10G, L4, "
        "RTX A5000, RTX A6000, RTX 6000 Ada, A40, L40, L40S, or a TOML file that describes a GPU. "
        "Default: measure this machine.",
        metavar="NAME",
        joins_with_commas=True,
    )
    gpus_per_node: int = flag(
        8,
        "Ranks in a node. They use the node's links, and ranks of different nodes the network.",
        at_least=1,
        at_most=2**22,
    )
    search: bool = flag(
        False,
        "Rank the parallel layouts for this model, global batch and world size. Layout flags "
        "that are given stay fixed.",
    )
    json: bool = flag(False, "Print one JSON object instead of tables.")
    plot: str | None = flag(
        None, "Draw the schedule, its memory, and what other plans would give.", metavar="F.png"
    )


# megasel preprocess

# These flags of Megatron's preprocess_data.py only steer how it works or reports.
_IGNORED_PREPROCESS_FLAGS = (
    "--chunk-size",
    "--dataset-impl",
    "--keep-sequential-samples",
    "--log-interval",
    "--partitions",
)
# These prepare sentences for BERT and T5.
_REFUSED_PREPROCESS_FLAGS = ("--split-sentences", "--keep-newlines", "--lang")
_TEXT_PREPROCESS_FLAGS = ("--json-keys", "--append-eod", "--text-documents")
_CHAT_PREPROCESS_FLAGS = ("--chat-template", "--chat-template-date")


@dataclass(frozen=True)
class PreprocessConfig:
    """Input and output."""

    input: tuple[str, ...] = flag(
        (),
        "Text, JSON, CSV or TSV files (plain or compressed), Parquet or Arrow files, or folders or "
        "patterns of them. - is standard input.",
        metavar="PATH",
        required=True,
    )
    output_prefix: str = flag(
        "", "Write PREFIX_KEY_document.bin and .idx for each key.", metavar="PREFIX", required=True
    )
    json_keys: tuple[str, ...] = flag(
        ("text",), "The JSON fields or table columns to tokenize.", metavar="KEY"
    )
    append_eod: bool = flag(False, "End each document with the tokenizer's end token.")
    text_documents: TextDocuments = flag("file", TEXT_DOCUMENTS_HELP)  # noqa: RUF009 (a string)
    skip_bad_lines: bool = flag(False, SKIP_BAD_LINES_HELP)
    sft: bool = flag(
        False, "The input is conversations. Write PREFIX_chat_document.bin and .idx, with labels."
    )
    chat_template: str | None = flag(None, CHAT_TEMPLATE_HELP, metavar="FILE")
    chat_template_date: str | None = flag(
        None, f"{CHAT_DATE_HELP} Default: today.", metavar="YYYY-MM-DD", parse=parse_date
    )
    workers: int | None = flag(
        None,
        "Processes that tokenize. By default, and for less than 4 MiB of input, the command's own "
        "process tokenizes, with a thread per core.",
        at_least=1,
        at_most=1024,
    )

    def problems(self) -> Iterator[str]:
        prefix = self.output_prefix
        if prefix.endswith("/"):
            yield f"--output-prefix {prefix} is a folder; add a name, such as {prefix}corpus"
        if len(set(self.json_keys)) < len(self.json_keys):
            yield "--json-keys names a key twice; give each once"
        for key in self.json_keys:
            if "/" in key:
                yield f"--json-keys {key} cannot be part of a file name; rename the field"


PREPROCESS_GROUPS = (PreprocessConfig, TokenizerConfig)


class PreprocessFlags(NamedTuple):
    """The parsed command line of `megasel preprocess`."""

    config: PreprocessConfig
    tokenizer: TokenizerConfig
    # The names of Megatron's flags that were given and are ignored.
    ignored: list[str]


def parse_preprocess(argv: Sequence[str]) -> PreprocessFlags:
    """Parse the flags of `megasel preprocess`, or raise all their problems."""
    parsed = Parsed(argv)
    given = [argument.name for argument in parsed.arguments]
    for name in given:
        if name in _REFUSED_PREPROCESS_FLAGS:
            parsed.problems.append(
                f"{name} is not supported, since a GPT trains on whole documents; drop it"
            )
    foreign = _IGNORED_PREPROCESS_FLAGS + _REFUSED_PREPROCESS_FLAGS
    parsed.arguments = [argument for argument in parsed.arguments if argument.name not in foreign]
    parsed.convert(PREPROCESS_GROUPS)
    config = parsed.build(PreprocessConfig)
    tokenizer = parsed.build(TokenizerConfig)
    for name in _TEXT_PREPROCESS_FLAGS if config.sft else _CHAT_PREPROCESS_FLAGS:
        if name in given:
            condition = "with" if config.sft else "without"
            parsed.problems.append(f"{name} has no effect {condition} --sft; drop it")
    raise_problems([*parsed.problems, *config.problems(), *tokenizer.problems()])
    ignored = [name for name in _IGNORED_PREPROCESS_FLAGS if name in given]
    return PreprocessFlags(config, tokenizer, ignored)


# megasel export

DEFAULT_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class ExportConfig:
    """Export."""

    load: str = flag("", "The folder that a run was given as --save.", metavar="DIR", required=True)
    output: str = flag("", "A new or empty folder for the model.", metavar="DIR", required=True)
    dtype: ExportDtype | None = flag(  # noqa: RUF009 (a string)
        None, "Type of the exported weights. Default: the one that the run computed in."
    )
    max_shard_size: int | None = flag(
        None,
        "Start another safetensors file beyond this size. Default: 5GB.",
        metavar="SIZE",
        parse=parse_size,
    )
    tokenizer_model: str | None = flag(
        None,
        "Export this tokenizer instead of the checkpoint's: a SentencePiece model, or a "
        "tokenizer.json, its folder or a name on the hub.",
        metavar="PATH",
    )
    no_tokenizer: bool = flag(False, "Export the model without a tokenizer.")

    def problems(self) -> Iterator[str]:
        if self.tokenizer_model and self.no_tokenizer:
            yield "--tokenizer-model and --no-tokenizer exclude each other; keep one"


def parse_export(argv: Sequence[str]) -> ExportConfig:
    """Parse the flags of `megasel export`, or raise all their problems."""
    parsed = Parsed(argv)
    parsed.convert([ExportConfig])
    config = parsed.build(ExportConfig)
    raise_problems([*parsed.problems, *config.problems()])
    return config


# megasel sample

# A lower temperature counts as 0, since dividing the logits by it could overflow.
MIN_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class SampleConfig:
    """Sampling."""

    load: str = flag(
        "", "A run's --save folder, or an iter_* folder in it.", metavar="DIR", required=True
    )
    prompt: str = flag("", "The text to continue.", required=True)
    chat: bool = flag(False, "Take --prompt as a user's message, and print only the answer.")
    max_new_tokens: int = flag(100, "Stop after this many tokens.", at_least=1)
    temperature: float = flag(
        1.0, "Divide the logits by this. 0 always takes the likeliest token.", at_least=0
    )
    top_k: int = flag(0, "Draw from this many of the likeliest tokens. 0 means all.", at_least=0)
    top_p: float = flag(
        1.0, "Draw from the likeliest tokens that add up to this probability.", above=0, at_most=1
    )
    seed: int = flag(1234, "Seed of the draws.", at_least=0, below=2**32)
    dtype: ExportDtype | None = flag(  # noqa: RUF009 (a string)
        None, "Type to compute in. Default: the one that the run computed in."
    )
    tokenizer_model: str | None = flag(
        None, "A tokenizer for a run that had only token ids.", metavar="PATH"
    )

    @property
    def is_greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    def problems(self) -> Iterator[str]:
        try:
            self.prompt.encode()
        except UnicodeEncodeError:
            yield "--prompt is not valid in this locale; give UTF-8, and set LC_ALL=C.UTF-8"
        if self.is_greedy and (self.top_k or self.top_p < 1):
            yield "--temperature 0 draws nothing; raise it, or drop --top-k and --top-p"


def with_prompt_attached(argv: Sequence[str]) -> list[str]:
    """Rewrite `--prompt TEXT` as `--prompt=TEXT`, so that the text may look like a flag."""
    attached = []
    words = iter(argv)
    for word in words:
        if word == "--prompt":
            word = f"--prompt={next(words, '')}"
        attached.append(word)
    return attached


def parse_sample(argv: Sequence[str]) -> SampleConfig:
    """Parse the flags of `megasel sample`, or raise all their problems."""
    parsed = Parsed(argv)
    parsed.convert([SampleConfig])
    config = parsed.build(SampleConfig)
    raise_problems([*parsed.problems, *config.problems()])
    return config
