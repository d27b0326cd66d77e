"""Writing a dataset of conversations, and showing the user what is in one."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megasel.data.chat.encoder import ChatEncoder
from megasel.data.chat.template import ChatTemplate
from megasel.data.files.documents import DocumentReader
from megasel.data.files.streams import paths_of
from megasel.data.indexed import CHAT_DTYPE, IndexedDataset, IndexedWriter
from megasel.data.messages import Log, count_of, first_few
from megasel.data.preprocess import Progress, encoded_batches
from megasel.data.tokenizers import Tokenizer
from megasel.errors import UserError

# The cache's version of reading, rendering and labelling conversations. Raise it whenever the same
# file would give other tokens or labels.
CHAT_VERSION = 1
# The example shows this many stretches with or without labels, and this much of each.
EXAMPLE_STRETCHES = 9
EXAMPLE_STRETCH_CHARS = 400


class WrittenConversations(NamedTuple):
    """The writer, for its counts, and what the user must be told whenever the data is used."""

    writer: IndexedWriter
    notices: list[str]


def write_conversations(
    reader: DocumentReader, template: ChatTemplate, prefix: Path, workers: int | None, log: Log
) -> WrittenConversations:
    """Write the dataset in constant memory. A failed write raises `OSError`."""
    results = encoded_batches(reader, ChatEncoder(template), template.tokenizer, workers)
    progress = Progress(reader, log)
    without_reasoning = 0
    with (
        IndexedWriter(prefix, CHAT_DTYPE, sources=paths_of(reader.files)) as writer,
        closing(results),
    ):
        for result in results:
            for place, error in result.refused:
                reader.bad_lines.report(
                    place.file, place.number, error.problem, error.remedy, place.unit
                )
            writer.add(*result.encoded)
            without_reasoning += result.without_reasoning
            progress.update(writer)
        if not writer.token_count:
            raise reader.no_text_error()
        writer.commit(template_digest=template.digest())

    notices = [reader.bad_lines.summary()] if reader.bad_lines.skipped else []
    if without_reasoning:
        notices.append(
            f"the chat template leaves out the reasoning of "
            f"{count_of(without_reasoning, 'conversation')} in {first_few(reader.files, 1)}; to "
            "train on it, give a --chat-template that renders it"
        )
    conversations = writer.document_count - writer.empty_document_count
    if writer.sequence_count > conversations:
        notices.append(
            f"{count_of(conversations, 'conversation')} in {first_few(reader.files, 1)} gave "
            f"{writer.sequence_count:,} sequences, since the chat template writes an answer "
            "differently once another turn follows it; each answer has the prompt of inference"
        )
    return WrittenConversations(writer, notices)


def check_kind_of_data(name: str, dataset: IndexedDataset, digest: bytes | None) -> None:
    """Refuse tokenized data that the run would misread. Without --sft, `digest` is None."""
    if dataset.template_digest == digest:
        return
    if digest is None:
        raise UserError(f"{name} holds chat data; to train on the assistant's turns, give --sft")
    if not dataset.is_chat:
        raise UserError(
            f"{name} holds text without labels; drop --sft, or prepare conversations with megasel "
            "preprocess --sft"
        )
    raise UserError(
        f"{name} was prepared with another tokenizer or chat template; give those that megasel "
        "preprocess had, or prepare it again"
    )


def example_lines(dataset: IndexedDataset, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield the dataset's first sequence, with its labelled tokens in double brackets."""
    stored = dataset[0]
    stretches = np.split(stored, 1 + np.flatnonzero(np.diff(stored < 0)))
    yield "the first conversation, with the loss on what is in [[ ]]:"
    for stretch in stretches[:EXAMPLE_STRETCHES]:
        text = tokenizer.decode(dataset.token_ids(stretch))
        if len(text) > EXAMPLE_STRETCH_CHARS:
            half = EXAMPLE_STRETCH_CHARS // 2
            text = f"{text[:half]} ... {text[-half:]}"
        # This spells out line breaks, and whatever else would steer a terminal.
        shown = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
        yield f"  [[{shown}]]" if stretch[0] < 0 else f"  {shown}"
    if len(stretches) > EXAMPLE_STRETCHES:
        yield "  ..."
