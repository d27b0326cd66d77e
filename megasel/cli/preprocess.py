"""`megasel preprocess`, which turns text, JSON or tables into Megatron's .bin and .idx."""

import dataclasses
import glob
import itertools
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from megasel.access import restrict
from megasel.cli.failure import log, sigterm_interrupts
from megasel.config.commands import PREPROCESS_GROUPS, PreprocessConfig, parse_preprocess
from megasel.config.data import DEFAULT_TRAINED_VOCAB_SIZE, TokenizerConfig
from megasel.config.flag import flags_of
from megasel.config.parser import format_help, wants_help
from megasel.data.chat.preprocess import example_lines, write_conversations
from megasel.data.chat.reader import ConversationReader
from megasel.data.chat.template import ChatTemplate, with_chat_template
from megasel.data.files.documents import DocumentReader
from megasel.data.files.listing import find_text_files
from megasel.data.files.repeats import without_repeats
from megasel.data.files.streams import Input, paths_of, pipes_among, rereadable
from megasel.data.indexed import IndexedDataset, IndexedWriter, open_partial, publish
from megasel.data.messages import count_of
from megasel.data.preprocess import write_datasets
from megasel.data.tokenizers import Tokenizer, load_tokenizer
from megasel.data.tokenizers.sentencepiece import train_sentencepiece
from megasel.errors import UserError

USAGE = "megasel preprocess --input PATH ... --output-prefix PREFIX [FLAGS]"
DESCRIPTION = (
    "Tokenize text, JSON, CSV, TSV, Parquet or Arrow into Megatron's .bin and .idx. Without a\n"
    "tokenizer, train a SentencePiece model on the input first, and write it to PREFIX.model.\n"
    "With --sft, render conversations by the tokenizer's chat template, and label their answers."
)


def run(argv: Sequence[str]) -> None:
    """Run the command with the arguments that follow its name."""
    if wants_help(argv):
        print(format_help(USAGE, DESCRIPTION, PREPROCESS_GROUPS))
        return
    config, tokenizer_config, ignored = parse_preprocess(argv)
    if ignored:
        log(f"ignoring {', '.join(ignored)}: documents always keep the order of the input")
    try:
        with sigterm_interrupts():
            _preprocess(config, tokenizer_config)
    except OSError as error:
        raise UserError(
            f"cannot write {config.output_prefix}*: {error.strerror or error}; give "
            "--output-prefix a writable place with free space"
        ) from None


def _preprocess(config: PreprocessConfig, tokenizer_config: TokenizerConfig) -> None:
    files = find_text_files(config.input, log)
    tokenizer = load_tokenizer(tokenizer_config)
    if config.sft:
        _preprocess_conversations(files, tokenizer, config, tokenizer_config)
        return
    pipes = pipes_among(files)
    reader = DocumentReader(files, config.json_keys, config.skip_bad_lines, config.text_documents)
    reader = without_repeats(reader, log)
    output = Path(config.output_prefix)
    output.parent.mkdir(parents=True, exist_ok=True)
    prefixes = [Path(f"{output}_{key}_document") for key in config.json_keys]

    if tokenizer is not None:
        writers = _tokenize(reader, tokenizer, prefixes, config)
    else:
        # Training a tokenizer takes a pass of its own, so pipes must be read twice.
        with rereadable(pipes, output.parent):
            vocab_size = tokenizer_config.vocab_size or DEFAULT_TRAINED_VOCAB_SIZE
            log(f"training a tokenizer of {vocab_size:,} pieces")
            tokenizer = train_sentencepiece(reader, vocab_size)
            _refuse_replacing_needed_model(tokenizer, output, prefixes)
            writers = _tokenize(reader, tokenizer, prefixes, config)
        model_path = _model_path(output)
        _write_model(tokenizer, model_path, paths_of(reader.files))
        tokenizer_config = dataclasses.replace(tokenizer_config, tokenizer_model=str(model_path))

    for writer in writers:
        print(_describe_output(writer))
    if reader.bad_lines.skipped:
        print(reader.bad_lines.summary())
    print(f"train with: {_training_flags(prefixes[0], tokenizer_config)}")


def _preprocess_conversations(
    files: Sequence[Input],
    tokenizer: Tokenizer | None,
    config: PreprocessConfig,
    tokenizer_config: TokenizerConfig,
) -> None:
    tokenizer = with_chat_template(tokenizer, config.chat_template)
    template = ChatTemplate(tokenizer, config.chat_template_date)
    reader = without_repeats(ConversationReader.of(files, config.skip_bad_lines), log)
    prefix = Path(f"{config.output_prefix}_chat_document")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    log(f"tokenizing {count_of(len(reader.files), 'file')}")
    writer, notices = write_conversations(reader, template, prefix, config.workers, log)

    dataset = IndexedDataset(prefix)
    print(*example_lines(dataset, tokenizer), sep="\n")
    conversations = count_of(writer.document_count - writer.empty_document_count, "conversation")
    print(
        f"wrote {prefix}.bin and .idx: {conversations}, {writer.token_count:,} tokens; "
        f"--seq-length {dataset.lengths.max()} holds the longest"
    )
    for notice in notices:
        print(notice)
    chat_flags = ["--sft"]
    if config.chat_template:
        chat_flags += ["--chat-template", _as_flag_value(config.chat_template)]
    print(f"train with: {shlex.join(chat_flags)} {_training_flags(prefix, tokenizer_config)}")


def _tokenize(
    reader: DocumentReader, tokenizer: Tokenizer, prefixes: Sequence[Path], config: PreprocessConfig
) -> list[IndexedWriter]:
    log(f"tokenizing {count_of(len(reader.files), 'file')}")
    return write_datasets(
        reader, tokenizer, prefixes, append_eod=config.append_eod, workers=config.workers, log=log
    )


def _describe_output(writer: IndexedWriter) -> str:
    documents = count_of(writer.document_count, "document")
    if writer.empty_document_count:
        documents += f" ({writer.empty_document_count:,} empty)"
    return f"wrote {writer.prefix}.bin and .idx: {documents}, {writer.token_count:,} tokens"


def _model_path(output: Path) -> Path:
    return Path(f"{output}.model")


def _holds_another_model(path: Path, tokenizer: Tokenizer) -> bool:
    return path.exists() and path.read_bytes() not in tokenizer.files.values()


def _refuse_replacing_needed_model(
    tokenizer: Tokenizer, output: Path, rewritten: Sequence[Path]
) -> None:
    """Refuse to replace the model if it may have tokenized datasets that are not `rewritten`."""
    model_path = _model_path(output)
    indexes = output.parent.glob(f"{glob.escape(output.name)}_*_document.idx")
    others = sorted({index.with_suffix("") for index in indexes} - set(rewritten))
    if others and _holds_another_model(model_path, tokenizer):
        raise UserError(
            f"a new tokenizer would replace {model_path}, which {others[0]} may need; give "
            f"--tokenizer-model {model_path}, or another --output-prefix"
        )


def _write_model(tokenizer: Tokenizer, path: Path, sources: Sequence[Path]) -> None:
    """Write the trained model. A different model at `path` is kept under another name."""
    (model,) = tokenizer.files.values()
    if _holds_another_model(path, tokenizer):
        backup = _back_up(path)
        restrict(backup, [path])
        print(f"kept the earlier {path} as {backup.name}, for data that it tokenized")
    with open_partial(path, sources) as file:
        file.write(model)
        publish(file)
    print(f"wrote {path}: {tokenizer.vocab_size:,} pieces")


def _training_flags(prefix: Path, tokenizer: TokenizerConfig) -> str:
    """Return the flags that train on the output, quoted for a shell."""
    words = ["--data-path", _as_flag_value(prefix)]
    for flag in flags_of(TokenizerConfig):
        value = getattr(tokenizer, flag.field)
        if value is not None:
            words += [flag.name, _as_flag_value(value)]
    return shlex.join(words)


def _as_flag_value(value: object) -> str:
    """Put ./ before a path that would otherwise be taken for a flag or a home folder."""
    return f"./{value}" if str(value).startswith(("-", "~")) else str(value)


def _back_up(path: Path) -> Path:
    """Copy a file that is about to be replaced to `NAME.1`, or the next free number."""
    candidates = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    backup = next(candidate for candidate in candidates if not candidate.exists())
    shutil.copy2(path, backup)
    return backup
