import itertools
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megasel.config.data import TokenizerConfig
from megasel.data.files.documents import DocumentReader
from megasel.data.preprocess import write_datasets
from megasel.data.tokenizers import load_saved_tokenizer, load_tokenizer
from megasel.data.tokenizers import sentencepiece as sentencepiece_module
from megasel.errors import UserError
from tests.data.helpers import read_documents, sentences, write_book, write_jsonl
from tests.ranks import ROOT

TEXT = "  the café keeps\n\n\t数据 and 😀 "


def trained_on(path, vocab_size=300):
    return sentencepiece_module.train_sentencepiece(
        DocumentReader([path], ["text"], False), vocab_size
    )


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
        assert (copy.pad, copy.pad_is_ambiguous) == (None, False)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pad_token": "<|im_end|>", "eos_token": "<|endoftext|>"}, (1, False)),
        ({"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}, (0, False)),
        ({"pad_token": "<new>", "extra_special_tokens": ["<new>"]}, (300, False)),
        ({"pad_token": "<|im_end|>", "eos_token": "<|im_end|>"}, (1, True)),
        ({"pad_token": "<|im_end|>", "bos_token": "<|im_end|>"}, (1, True)),
        ({"pad_token": "<|im_end|>", "unk_token": "<|im_end|>"}, (1, True)),
        ({"pad_token": "<|endoftext|>"}, (0, True)),
        ({"tokenizer_class": "Qwen2Tokenizer"}, (0, True)),
        ({"tokenizer_class": "GPT2Tokenizer"}, (None, False)),
    ],
)
def test_the_pad_token_is_autotokenizers_and_is_saved(tmp_path, gpt2_folder, settings, expected):
    with_template(gpt2_folder, tmp_path, "$A", **settings)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).pad_token_id == expected[0]
    tokenizer = from_model(tmp_path)
    saved = load_saved_tokenizer(tmp_path / "saved", tokenizer.save(tmp_path / "saved"))
    for copy in (tokenizer, saved, pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.pad, copy.pad_is_ambiguous) == expected


def test_a_sentencepiece_model_may_have_a_pad_token(tmp_path):
    options = {"vocab_size": 50, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(20)), model_prefix=tmp_path / "m", pad_id=3, **options
    )
    tokenizer = from_model(tmp_path / "m.model")
    saved = load_saved_tokenizer(tmp_path / "saved", tokenizer.save(tmp_path / "saved"))
    assert {(each.pad, each.pad_is_ambiguous) for each in (tokenizer, saved)} == {(3, False)}


def test_a_changed_or_newer_saved_tokenizer_is_refused(tmp_path, sentencepiece_file):
    description = from_model(sentencepiece_file).save(tmp_path)
    with pytest.raises(UserError, match="format version 2"):
        load_saved_tokenizer(tmp_path, {**description, "version": 2})
    (tmp_path / "tokenizer.model").write_bytes(b"other")
    with pytest.raises(UserError, match=r"tokenizer\.model has changed"):
        load_saved_tokenizer(tmp_path, description)


# SentencePiece spells a space as U+2581, so that one character comes back as a space.
@settings(max_examples=150)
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
@pytest.mark.parametrize("vocab_size", [sentencepiece_module.MIN_VOCAB_SIZE, 2000])
def test_any_text_can_be_trained_on(tmp_path, text, vocab_size):
    (tmp_path / "odd.txt").write_text(text, "utf-8")
    tokenizer = trained_on(tmp_path / "odd.txt", vocab_size)
    assert tokenizer.vocab_size <= vocab_size
    assert tokenizer.decode(tokenizer.encode(text + TEXT)) == text + TEXT


def test_training_sees_the_end_of_a_text_larger_than_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(sentencepiece_module, "MIN_SAMPLE_CHARS", 2000)
    monkeypatch.setattr(sentencepiece_module, "SENTENCE_CHARS", 100)
    monkeypatch.setattr(sentencepiece_module, "SAMPLE_CHARS_PER_PIECE", 0)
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


def test_truncation_and_padding_in_the_file_are_off(tmp_path, gpt2_folder):
    theirs = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    expected = [theirs.encode(text).ids for text in (TEXT, "a")]
    theirs.enable_truncation(3)
    theirs.enable_padding()
    theirs.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_end|> $A", special_tokens=[("<|im_end|>", 1)]
    )
    theirs.save(str(tmp_path / "tuned.json"))
    ours = from_model(tmp_path / "tuned.json")
    assert (ours.prefix, ours.encode_batch([TEXT, "a"]), ours.suffix) == ((1,), expected, ())


@pytest.mark.parametrize("token", ["<|im_end|>", {"__type": "AddedToken", "content": "<|im_end|>"}])
def test_the_folder_names_the_end_token(tmp_path, gpt2_folder, token):
    shutil.copy(gpt2_folder / "tokenizer.json", tmp_path)
    assert from_model(tmp_path).eod == 0
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": token}))
    assert from_model(tmp_path).eod == 1


def test_a_name_that_is_no_path_goes_to_the_hub(gpt2_folder, monkeypatch):
    load = transformers.AutoTokenizer.from_pretrained

    def download(name, trust_remote_code, **options):
        assert trust_remote_code is False
        if name != "some/model":
            raise OSError("404\nNot found")
        return load(gpt2_folder, **options)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", download)
    monkeypatch.setattr("megasel.data.tokenizers.huggingface._check_class", lambda _: None)
    assert from_model("some/model").vocab_size == 300
    with pytest.raises(UserError, match=r"some/typo \(404 Not found\)"):
        from_model("some/typo", tokenizer_type="HuggingFaceTokenizer")


def documents_of(tokenizer, texts, tmp_path, append_eod=False, workers=None):
    reader = DocumentReader(
        [write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])], ["text"], False
    )
    prefix = tmp_path / "out"
    write_datasets(reader, tokenizer, [prefix], append_eod=append_eod, workers=workers, log=print)
    return [list(itertools.chain(*document)) for document in read_documents(prefix)]


def with_template(source, folder, template, **settings):
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def start_token(source, folder, _):
    with_template(source, folder, "<|im_end|> $A")


def token_in_config_only(source, folder, _):
    added = {"300": {"content": "<|turn|>", "special": True, "normalized": False}}
    with_template(source, folder, "$A", added_tokens_decoder=added)


def prefix_space(source, folder, _):
    with_template(source, folder, "$A", tokenizer_class="GPT2Tokenizer", add_prefix_space=True)


def qwen2_vocab_and_merges(source, folder, _):
    """Unlike GPT-2, Qwen2 keeps a bracket with the word after it."""
    vocab = json.loads((source / "vocab.json").read_text("utf-8")) | {"(x": 300}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("#version: 0.2\n( x\n")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2"}))


def llama_pieces(_, folder, pieces):
    shutil.copy(pieces, folder)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    "write", [start_token, token_in_config_only, prefix_space, qwen2_vocab_and_merges, llama_pieces]
)
def test_documents_get_the_ids_of_autotokenizer(tmp_path, gpt2_folder, sentencepiece_file, write):
    folder, texts = tmp_path / "model", [TEXT, "f(x).\nthe<|turn|> rank", *sentences(5)]
    folder.mkdir()
    write(gpt2_folder, folder, sentencepiece_file)
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    tokenizer = from_model(folder)
    saved = load_saved_tokenizer(tmp_path / "saved", tokenizer.save(tmp_path / "saved"))
    for copy in (tokenizer, saved, pickle.loads(pickle.dumps(tokenizer))):
        assert documents_of(copy, texts, tmp_path) == expected
    assert documents_of(from_model(gpt2_folder), texts, tmp_path) != expected
    # The cache's key does not depend on where the files lie.
    assert from_model(folder.rename(tmp_path / "moved")).fingerprint() == tokenizer.fingerprint()


def test_one_end_token_and_none_for_an_empty_document(tmp_path, gpt2_folder):
    with_template(gpt2_folder, tmp_path, "<|im_end|> $A <|endoftext|>")
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert (expected[0], expected[-1]) == (1, 0)
    assert documents_of(from_model(tmp_path), [TEXT, ""], tmp_path, True) == [expected, []]


def test_workers_and_gpt2_files_need_neither_transformers_nor_torch(gpt2_folder):
    program = (
        "import pickle, sys; from pathlib import Path; "
        "tokenizer = pickle.load(sys.stdin.buffer); tokenizer.encode('a'); "
        "tokenizer.from_gpt2_files(Path(sys.argv[1]), Path(sys.argv[2])); "
        "sys.exit('transformers' in sys.modules or 'torch' in sys.modules)"
    )
    command = [
        sys.executable,
        "-c",
        program,
        gpt2_folder / "vocab.json",
        gpt2_folder / "merges.txt",
    ]
    subprocess.run(command, input=pickle.dumps(from_model(gpt2_folder)), cwd=ROOT, check=True)


def test_a_tokenizers_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="custom code"):
        from_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_models_folder_without_a_tokenizer_is_refused(tmp_path):
    """transformers makes up an empty one."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(UserError, match="no vocabulary"):
        from_model(tmp_path)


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
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="install megasel's hf extra"):
        from_model(gpt2_folder)
