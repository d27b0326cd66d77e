"""TRL's copies of published chat templates, each on a small tokenizer that has its markers."""

import json
import re
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from megasel.data.chat.encoder import ChatEncoder
from megasel.data.chat.layouts import conversation_of
from megasel.data.chat.template import ChatTemplate
from megasel.data.files.documents import Piece
from megasel.data.files.textfiles import Place
from megasel.data.tokenizers.huggingface import MAIN_FILE, SETTINGS_FILE, HuggingFaceTokenizer

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

DATE = "2031-02-03"
START, END = "<s>", "</s>"
MARKER = re.compile(
    r"<\|?[\w/:]+\|>|<\|\w+>|<｜[^<>｜]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|<sop>"  # noqa: RUF001
)
# As in Qwen's tokenizers, these are added tokens that are not special.
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# The tokenizers learn to join white space, as real ones do.
CORPUS = ["user\nassistant\n\nWhat is it? It is four. And now?\n\n\n  Hello. system model"] * 2


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calling(**arguments):
    function = {"name": "add", "arguments": arguments}
    return assistant("", tool_calls=[{"type": "function", "id": "call12345", "function": function}])


def tools(description="Adds numbers."):
    parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}}
    function = {"name": "add", "description": description, "parameters": parameters}
    return [{"type": "function", "function": function}]


SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "RESULT", "name": "add", "tool_call_id": "call12345"}
TURNS = [user("What is it?"), assistant("It is four."), user("And now?"), assistant("Five.")]
ROWS = {
    "one turn": {"messages": TURNS[:2]},
    "two turns": {"messages": TURNS},
    "system": {"messages": [SYSTEM, *TURNS]},
    "tools": {"messages": [TURNS[0], calling(a=2), RESULT, *TURNS[1:]], "tools": tools()},
    "reasoning": {
        "messages": [
            TURNS[0],
            assistant("It is four.", reasoning_content="Count."),
            TURNS[2],
            assistant("Five.", reasoning_content="Add one."),
        ]
    },
    "white space": {
        "messages": [TURNS[0], assistant("\n\nIt is four. "), TURNS[2], assistant("  Five.\n")]
    },
    "not ASCII": {"messages": [user("Wie groß? 你好"), assistant("🙂 Größe 四"), *TURNS[2:]]},
}


def published(name):
    """Return the text of one of TRL's templates, without the seconds that importing TRL takes."""
    spec = find_spec("trl") or pytest.skip("TRL is not installed")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def _library_tokenizer(kind):
    """Return a tokenizer like that of Llama 3 ("bytes"), Mistral ("metaspace") or Llama 2."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind != "bytes"))
    if kind == "bytes":
        to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words = tokenizers.Regex(r" ?\p{L}+| ?[^\s\p{L}]+\n*|\s*\n+|\s+(?!\S)|\s+")
        split = tokenizers.pre_tokenizers.Split(words, "isolated")
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, to_bytes])
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
        )
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    # Like SentencePiece's, the other tokenizers never join a line break to anything.
    corpus = CORPUS if kind == "bytes" else " ".join(CORPUS).split("\n")
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer = tokenizers.Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    if kind == "prepending":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = tokenizers.normalizers.Sequence(
            [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        )
    return tokenizer


class Sequence(NamedTuple):
    """The tokens of one sequence, and whether each takes a loss."""

    ids: list[int]
    labelled: list[bool]

    def answers(self):
        """Return the slice of each run of labelled tokens."""
        runs = groupby(range(len(self.ids)), key=self.labelled.__getitem__)
        indices = [list(run) for is_labelled, run in runs if is_labelled]
        return [slice(run[0], run[-1] + 1) for run in indices]


class Chat:
    """One template and tokenizer, both in megasel (`encoder`) and in transformers (`theirs`).

    The tokenizer would put a start token before a text, and its end token is also its pad.
    """

    def __init__(self, source, kind="bytes", markers=None):
        library = _library_tokenizer(kind)
        markers = sorted(set(MARKER.findall(source))) if markers is None else markers
        library.add_special_tokens([START, END, *markers])
        library.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in TAGS])
        start, end = map(library.token_to_id, (START, END))
        library.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{START} $A", special_tokens=[(START, start)]
        )
        settings = {"bos_token": START, "eos_token": END, "pad_token": END, "chat_template": source}
        files = {MAIN_FILE: library.to_str().encode(), SETTINGS_FILE: json.dumps(settings).encode()}
        self.tokenizer = HuggingFaceTokenizer(files, end, [start])
        self.encoder = ChatEncoder(ChatTemplate(self.tokenizer, DATE))
        self.theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=library, **settings)

    def encode(self, *rows):
        texts = [json.dumps(conversation_of(row), ensure_ascii=False) for row in rows]
        batch = [(Piece(text, place=Place("chats.jsonl", 1, "line")),) for text in texts]
        return self.encoder.encode(batch, threads=1)

    def sequences(self, row):
        encoded, refused, _ = self.encode(row)
        if refused:
            raise refused[0].error
        parts = np.split(encoded.tokens, np.cumsum(encoded.lengths)[:-1])
        return [Sequence(np.maximum(part, ~part).tolist(), (part < 0).tolist()) for part in parts]

    def answers(self, row):
        """Return the text of each run of labelled tokens."""
        return [
            self.tokenizer.decode(sequence.ids[answer])
            for sequence in self.sequences(row)
            for answer in sequence.answers()
        ]

    def prompts(self, row):
        """Return the tokens before each run of labelled tokens."""
        return [
            sequence.ids[: answer.start]
            for sequence in self.sequences(row)
            for answer in sequence.answers()
        ]

    def prompts_at_inference(self, row):
        """Return the tokens that transformers would give the model for each answer."""
        messages, answers, variables = conversation_of(row)
        options = {"add_generation_prompt": True, "return_dict": False, **variables}
        return [self.apply_chat_template(messages[:index], **options) for index in answers]

    def apply_chat_template(self, messages, **options):
        with transformers_on_the_date():
            return self.theirs.apply_chat_template(messages, **options)


@contextmanager
def transformers_on_the_date():
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.fromisoformat(DATE)
        yield


@cache
def chat_of(name, kind="bytes"):
    return Chat(published(name), kind)
