"""A long text is tokenized in pieces, and has the tokens that the library gives it whole."""

import json

import pytest
import sentencepiece
import tokenizers
from tokenizers.processors import TemplateProcessing

from megasel.data import preprocess
from megasel.data.files import documents
from megasel.data.files.documents import DocumentReader, cut_into_pieces
from megasel.data.preprocess import write_datasets
from megasel.data.tokenizers import Tokenizer
from tests.data.helpers import read_documents, sentences

TEXT = "".join(
    text + ("\n\n", "  ", "\n\t", "\u3002", " 12\n")[k % 5] for k, text in enumerate(sentences(60))
)
EOD = 999


class Library(Tokenizer):
    vocab_size, eod = 1000, EOD

    def __init__(self, encode, adds=((), ())):
        """`encode` gives its own tokens between the two lists of `adds`."""
        self.prefix, self.suffix = adds
        self._encode = lambda text: encode(text)[len(self.prefix) : -len(self.suffix) or None]
        self.longest = 0

    def encode_batch(self, texts, threads=1):
        self.longest = max([self.longest, *map(len, texts)])
        return [self._encode(text) for text in texts]

    def decode(self, tokens):
        raise NotImplementedError


@pytest.fixture(scope="module")
def libraries(tmp_path_factory, gpt2_folder):
    prefix = tmp_path_factory.mktemp("spaces") / "model"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(200)),
        model_prefix=prefix,
        model_type="bpe",
        vocab_size=80,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    bare, wrapped = (tokenizers.Tokenizer.from_file(f"{gpt2_folder}/tokenizer.json") for _ in "ab")
    wrapped.post_processor = TemplateProcessing("A $A B", special_tokens=[("A", 900), ("B", 901)])
    return {
        "adds a space": sentencepiece.SentencePieceProcessor(model_file=f"{prefix}.model").encode,
        "adds nothing": lambda text: bare.encode(text).ids,
        "adds start and end": lambda text: wrapped.encode(text).ids,
    }


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARS", 7)
    for module in (documents, preprocess):
        monkeypatch.setattr(module, "MAX_PIECE_CHARS", 50)
    monkeypatch.setattr("megasel.data.preprocess.BATCH_CHARS", 300)


def documents_of(path, tokenizer):
    reader, prefix = DocumentReader([path, path], ["text"], False), path.with_suffix("")
    write_datasets(reader, tokenizer, [prefix], append_eod=True, workers=None, log=print)
    return read_documents(prefix)


@pytest.mark.parametrize("kind", ["adds a space", "adds nothing", "adds start and end"])
def test_a_file_and_a_long_record_have_the_tokens_of_the_whole_text(tmp_path, libraries, kind):
    adds = ((900,), (901,)) if kind == "adds start and end" else ((), ())
    tokenizer, whole = Library(libraries[kind], adds), [*libraries[kind](TEXT), EOD]
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": TEXT}))
    first, second = documents_of(tmp_path / "book.txt", tokenizer)
    assert first == second
    assert [token for sequence in first for token in sequence] == whole
    assert documents_of(tmp_path / "long.jsonl", tokenizer) == [[whole]] * 2
    assert tokenizer.longest <= 51
    if kind != "adds nothing":
        cut = [libraries[kind](piece.text) for piece in cut_into_pieces([TEXT])]
        assert sum(map(len, cut)) > len(whole)


def test_text_without_word_ends_is_cut_anywhere_and_loses_nothing(tmp_path):
    def in_pairs(text):
        return [900] + [int("1" + text[k : k + 2]) for k in range(0, len(text), 2)]

    (tmp_path / "digits.txt").write_text(digits := "0123456789" * 33)
    tokenizer = Library(in_pairs, ((900,), ()))
    document, _ = documents_of(tmp_path / "digits.txt", tokenizer)
    assert [token for sequence in document for token in sequence] == [*in_pairs(digits), EOD]


def test_the_pieces_do_not_depend_on_the_lines():
    cut = list(cut_into_pieces(TEXT.splitlines(keepends=True)))
    assert cut == list(cut_into_pieces([TEXT])) == list(cut_into_pieces(TEXT))
    assert "".join(piece.text for piece in cut) == TEXT
