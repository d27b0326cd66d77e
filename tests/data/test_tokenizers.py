import json
import pickle
import shutil
import sys

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megasel.config.data import TokenizerConfig
from megasel.data.documents import DocumentReader
from megasel.data.tokenizers import load_saved_tokenizer, load_tokenizer, training
from megasel.errors import UserError
from tests.data.helpers import sentences, write_book

TEXT = "  the café keeps\n\n\t数据 and 😀 "


def trained_on(path, vocab_size=300):
    return training.train_sentencepiece(DocumentReader([path], ["text"], False), vocab_size)


def from_model(path, **flags):
    return load_tokenizer(TokenizerConfig(tokenizer_model=str(path), **flags))


def from_gpt2_files(vocab, merges):
    return load_tokenizer(TokenizerConfig(vocab_file=str(vocab), merge_file=str(merges)))


@pytest.fixture(params=["sentencepiece", "gpt2", "huggingface", "null"])
def tokenizer(request, sentencepiece_file, gpt2_folder):
    if request.param == "null":
        return load_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=50))
    if request.param == "gpt2":
        return from_gpt2_files(gpt2_folder / "vocab.json", gpt2_folder / "merges.txt")
    return from_model(sentencepiece_file if request.param == "sentencepiece" else gpt2_folder)


def test_a_saved_or_pickled_tokenizer_is_the_same(tmp_path, tokenizer):
    description = json.loads(json.dumps(tokenizer.save(tmp_path / "saved")))
    text = "4 8 15" if tokenizer.kind == "null" else TEXT
    saved = load_saved_tokenizer(tmp_path / "saved", description)
    for copy in (saved, pickle.loads(pickle.dumps(tokenizer))):
        assert copy.fingerprint() == tokenizer.fingerprint()
        assert copy.encode(text) == tokenizer.encode(text)
        assert copy.decode(copy.encode(text)) == text
        assert 0 <= copy.eod < copy.vocab_size


def test_a_changed_or_newer_saved_tokenizer_is_refused(tmp_path, sentencepiece_file):
    description = from_model(sentencepiece_file).save(tmp_path)
    with pytest.raises(UserError, match="format version 2"):
        load_saved_tokenizer(tmp_path, {**description, "version": 2})
    (tmp_path / "tokenizer.model").write_bytes(b"other")
    with pytest.raises(UserError, match=r"tokenizer\.model has changed"):
        load_saved_tokenizer(tmp_path, description)


# SentencePiece spells a space as U+2581, so that one character comes back as a space.
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
@example(" <s> </s> <unk> <0x41> \r\n\0 ﬁ ")
def test_a_trained_model_is_lossless(sentencepiece_file, text):
    tokenizer = from_model(sentencepiece_file)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_training_is_deterministic_and_depends_on_the_text(tmp_path):
    first, again = (trained_on(write_book(tmp_path / name)) for name in ("a.txt", "b.txt"))
    other = trained_on(write_book(tmp_path / "c.txt", seed=1))
    assert first.files == again.files != other.files
    assert first.vocab_size == 300


@pytest.mark.parametrize(
    "text",
    [
        "a",
        "\n",
        " ",
        "\t",
        "<unk>",
        "\u2585",
        "x" * 20000,
        "".join(map(chr, range(0x4E00, 0x5E00))),
    ],
    ids=lambda text: ascii(text[:5]),
)
@pytest.mark.parametrize("vocab_size", [training.MIN_VOCAB_SIZE, 2000])
def test_any_text_can_be_trained_on(tmp_path, text, vocab_size):
    (tmp_path / "odd.txt").write_text(text, "utf-8")
    tokenizer = trained_on(tmp_path / "odd.txt", vocab_size)
    assert tokenizer.vocab_size <= vocab_size
    assert tokenizer.decode(tokenizer.encode(text + TEXT)) == text + TEXT


def test_training_sees_the_end_of_a_text_larger_than_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MIN_SAMPLE_CHARS", 2000)
    monkeypatch.setattr(training, "SENTENCE_CHARS", 100)
    monkeypatch.setattr(training, "SAMPLE_CHARS_PER_PIECE", 0)
    (tmp_path / "book.txt").write_text("first\n\n" * 3000 + "zulu\n\n" * 3000)
    assert len(trained_on(tmp_path / "book.txt").encode("zulu")) == 1


def test_a_vocabulary_too_small_to_train_is_refused(tmp_path):
    with pytest.raises(UserError, match="--vocab-size 100; give between 264"):
        trained_on(write_book(tmp_path / "book.txt"), 100)


def test_gpt2_files_give_the_librarys_tokens_even_from_windows(tmp_path, gpt2_folder):
    merges = (gpt2_folder / "merges.txt").read_text("utf-8")
    (tmp_path / "merges.txt").write_text(merges, "utf-8-sig", newline="\r\n")
    ours = from_gpt2_files(gpt2_folder / "vocab.json", tmp_path / "merges.txt")
    theirs = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    for text in [TEXT, "a<|endoftext|>b", *sentences(20, seed=5)]:
        assert ours.encode(text) == theirs.encode(text).ids
    assert ours.eod == theirs.token_to_id("<|endoftext|>")


def test_truncation_padding_and_start_tokens_in_the_file_are_off(tmp_path, gpt2_folder):
    theirs = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    expected = [theirs.encode(text).ids for text in (TEXT, "a")]
    theirs.enable_truncation(3)
    theirs.enable_padding()
    theirs.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_end|> $A", special_tokens=[("<|im_end|>", 1)]
    )
    theirs.save(str(tmp_path / "tuned.json"))
    assert from_model(tmp_path / "tuned.json").encode_batch([TEXT, "a"]) == expected


@pytest.mark.parametrize("token", ["<|im_end|>", {"content": "<|im_end|>"}])
def test_the_folder_names_the_end_token(tmp_path, gpt2_folder, token):
    shutil.copy(gpt2_folder / "tokenizer.json", tmp_path)
    assert from_model(tmp_path).eod == 0
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": token}))
    assert from_model(tmp_path).eod == 1


def test_a_name_that_is_no_path_goes_to_the_hub(gpt2_folder, monkeypatch):
    def download(name, allow_patterns, revision=None):
        assert "tokenizer.json" in allow_patterns
        if name != "some/model":
            raise OSError("404\nmany more lines")
        return str(gpt2_folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert from_model("some/model", tokenizer_type="HuggingFaceTokenizer").vocab_size == 300
    with pytest.raises(UserError, match=r"some/typo is no local path.*\(404\)"):
        from_model("some/typo", tokenizer_type="HuggingFaceTokenizer")


@pytest.mark.parametrize("name", ["bad.model", "bad.json"])
@pytest.mark.parametrize("data", [None, b"", b"{}", b"\xff not a model"])
def test_a_missing_or_wrong_file_is_named(tmp_path, name, data):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=name):
        from_model(tmp_path / name)


def test_swapped_gpt2_files_are_refused(gpt2_folder):
    with pytest.raises(UserError, match="check --vocab-file and --merge-file"):
        from_gpt2_files(gpt2_folder / "merges.txt", gpt2_folder / "vocab.json")


def test_a_missing_extra_is_named(gpt2_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UserError, match="install megasel's hf extra"):
        from_model(gpt2_folder)
