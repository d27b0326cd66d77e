import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.data.corpus import vocab_size_of
from megasel.data.default_corpus import default_documents
from megasel.errors import UserError
from tests.data.helpers import (
    corpus_of,
    random_documents,
    read_documents,
    rows,
    sentences,
    splits_of,
    write_book,
    write_documents,
    write_jsonl,
)


@pytest.fixture
def prefix(tmp_path):
    return write_documents(tmp_path / "web_text_document", random_documents(200))


def texts_in(corpus):
    (dataset,) = corpus.datasets.values()
    documents = [np.concatenate(each) for each in read_documents(dataset.idx_path.with_suffix(""))]
    assert all(tokens[-1] == corpus.tokenizer.eod for tokens in documents)
    assert np.sum(dataset.tokens == corpus.tokenizer.eod) == len(documents)
    return [corpus.tokenizer.decode(tokens[:-1]) for tokens in documents]


def counts_of(samples, vocab_size):
    return np.bincount(np.concatenate(rows(samples)), minlength=vocab_size)


def test_the_default_corpus_has_a_fair_validation_split(tmp_path):
    corpus = corpus_of(tmp_path, tokenizer=TokenizerConfig())
    assert corpus.vocab_size == corpus.tokenizer.vocab_size == 2000
    assert vocab_size_of(DataConfig(), TokenizerConfig()) == 2000
    assert texts_in(corpus) == default_documents()
    assert len(set(default_documents())) == len(default_documents())
    made = splits_of(corpus, train=1, valid=1, seq_length=128)
    assert len(made.valid) >= 50
    train, valid = counts_of(made.train, 2000) + 1, counts_of(made.valid, 2000)
    surprise = -np.log(train / train.sum())
    assert np.average(surprise, weights=valid) == pytest.approx(
        np.average(surprise, weights=train), rel=0.03
    )


def test_a_book_is_one_document_or_its_paragraphs_and_each_is_tokenized_once(tmp_path):
    book, said = write_book(tmp_path / "mon livre é.txt"), []
    for _ in range(2):
        assert texts_in(corpus_of(tmp_path, book, log=said.append)) == [book.read_text("utf-8")]
        corpus = corpus_of(tmp_path, book, log=said.append, text_documents="paragraph")
        assert texts_in(corpus) == [text + "\n\n" for text in sentences(300)]
    assert [line.split()[0] for line in said] == ["training", "tokenizing"] * 2


def test_files_are_split_and_shuffled_with_their_text_unbroken(tmp_path):
    """Each file counts upwards, so a sample shows where it was cut or joined."""
    for k in range(3):
        ids = range(4000 * k, 4000 * k + 3000)
        (tmp_path / f"{k}.txt").write_text("".join(f"{number}\n\n" for number in ids))
    null = TokenizerConfig("NullTokenizer", vocab_size=20000)

    def samples(**flags):
        corpus = corpus_of(tmp_path, *sorted(tmp_path.glob("*.txt")), tokenizer=null, **flags)
        made = splits_of(corpus, train=2000, valid=1)
        return np.array(rows(made.train)), np.array(rows(made.valid))

    train, valid = samples(split="90,10")
    assert train[train < 20000].max() < valid.min()
    assert 11000 - valid.min() == pytest.approx(900, abs=64)
    assert (np.diff(valid[valid[:, -1] < 20000]) == 1).all()
    jumps = np.diff(train) != 1
    assert set(train[:, :-1][jumps]) == {2999, 6999, 20000, valid.min() - 1}
    assert set(train[:, 1:][jumps]) == {0, 4000, 8000, 20000}
    assert np.mean(np.diff(samples(text_documents="paragraph")[0]) == 1) < 0.01


def test_an_edit_is_noticed_though_size_and_time_stay(tmp_path):
    book = write_book(tmp_path / "book.txt")
    corpus_of(tmp_path, book)
    stat = book.stat()
    book.write_bytes(book.read_bytes().replace(b"rank", b"RANK"))
    os.utime(book, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "".join(texts_in(corpus_of(tmp_path, book))) == book.read_text("utf-8")


def test_another_tokenizer_or_key_tokenizes_again(tmp_path, sentencepiece_file, gpt2_folder):
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": "the rank", "title": "a layer"}])
    for model in (sentencepiece_file, gpt2_folder):
        for key, text in [("text", "the rank"), ("title", "a layer")]:
            tokenizer = TokenizerConfig(tokenizer_model=str(model))
            assert texts_in(corpus_of(tmp_path, data, tokenizer=tokenizer, json_key=key)) == [text]


def test_several_texts_without_weights_are_one_corpus(tmp_path):
    books = [write_book(tmp_path / f"{k}.txt", 2, seed=k) for k in range(3)]
    corpus = corpus_of(tmp_path, *books)
    assert texts_in(corpus) == [book.read_text("utf-8") for book in books]


def test_the_tokenizer_is_trained_on_training_text_only(tmp_path):
    train = (str(write_book(tmp_path / "train.txt")),)
    (tmp_path / "valid.txt").write_text("zulu\n\n" * 500)
    corpus = corpus_of(tmp_path, train_data_path=train, valid_data_path=(f"{tmp_path}/valid.txt",))
    assert len(corpus.tokenizer.encode("zulu")) > 1
    made = splits_of(corpus, valid=2, test=2)
    assert "zulu" in corpus.tokenizer.decode(made.valid[0])
    assert made.test is None


def test_skipped_lines_are_reported_by_every_run(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": "fine"}, {"text": None}])
    for _ in range(2):
        said = []
        corpus_of(tmp_path, data, log=said.append, skip_bad_lines=True)
        assert said[-1].startswith("skipped 1 bad line:")
    with pytest.raises(UserError, match="line 2"):
        corpus_of(tmp_path, data)


def test_unused_splits_are_none(tmp_path, prefix):
    for corpus in (
        corpus_of(tmp_path, prefix, split="9,0,1"),
        corpus_of(tmp_path, mock_data=True, split="9,0,1"),
    ):
        made = splits_of(corpus, train=5, valid=5, test=0)
        assert len(made.train) >= 5
        assert (made.valid, made.test, made.notices) == (None, None, [])


def test_a_split_too_small_for_a_sample_is_an_error_or_for_test_a_notice(tmp_path, prefix):
    corpus = corpus_of(tmp_path, prefix)
    with pytest.raises(UserError, match=r"valid split of .*web_text_document .*--eval-iters 0"):
        splits_of(corpus, valid=1, seq_length=1000)
    with pytest.raises(UserError, match=r"train split of .* one sample takes 10,001"):
        splits_of(corpus, seq_length=10000)
    made = splits_of(corpus, test=1, seq_length=1000)
    assert made.test is None
    assert "test split of" in made.notices[0]
    tiny = write_documents(tmp_path / "tiny", [[[1] * 16]])
    with pytest.raises(UserError, match=r"test split of .*tiny has 16 tokens"):
        splits_of(corpus_of(tmp_path, train_data_path=(prefix,), test_data_path=(tiny,)), test=1)


def test_wrong_paths_are_reported_together_with_hints(tmp_path, prefix):
    with pytest.raises(UserError, match="3 problems") as error:
        corpus_of(tmp_path, tmp_path / "web", tmp_path / "typo.txt", tmp_path / "x*")
    assert f"did you mean {prefix}?" in str(error.value)
    assert f"no file or folder {tmp_path}/typo.txt" in str(error.value)
    assert f"no file matches {tmp_path}/x*" in str(error.value)


def test_either_file_of_a_pair_names_it(tmp_path, prefix):
    expected = rows(splits_of(corpus_of(tmp_path, prefix)).train)
    for suffix in (".bin", ".idx"):
        assert rows(splits_of(corpus_of(tmp_path, prefix + suffix)).train) == expected


def test_tokenized_data_needs_its_tokenizer(tmp_path, prefix):
    with pytest.raises(UserError, match=r"already tokenized.*--vocab-size"):
        corpus_of(tmp_path, prefix, tokenizer=TokenizerConfig())
    with pytest.raises(UserError, match="already tokenized"):
        vocab_size_of(DataConfig((prefix,)), TokenizerConfig())
    with pytest.raises(UserError, match=r"already tokenized.*--merge-file$"):
        corpus_of(tmp_path, prefix, write_book(tmp_path / "book.txt"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"vocab_size": 512}, 512),
        ({"tokenizer_type": "NullTokenizer", "vocab_size": 512}, 513),
        ({"tokenizer_model": "."}, 300),
        ({"tokenizer_model": ".", "vocab_size": 512}, 512),
    ],
)
def test_the_vocabulary_is_known_without_data(tmp_path, gpt2_folder, monkeypatch, flags, expected):
    monkeypatch.chdir(gpt2_folder)
    tokenizer, text = TokenizerConfig(**flags), tmp_path / "ids.txt"
    assert vocab_size_of(DataConfig((str(text),)), tokenizer) == expected
    text.write_text("1 2 3\n")
    assert corpus_of(tmp_path, text, tokenizer=tokenizer).vocab_size == expected
    assert corpus_of(tmp_path, mock_data=True, tokenizer=tokenizer).vocab_size == expected


def test_a_vocabulary_below_the_tokenizers_is_refused(gpt2_folder):
    with pytest.raises(UserError, match="--vocab-size 299 is less than the 300 tokens"):
        vocab_size_of(DataConfig(), TokenizerConfig(None, str(gpt2_folder), vocab_size=299))


def test_mock_data_depends_on_seed_split_and_index_alone(tmp_path):
    corpus = corpus_of(tmp_path, mock_data=True)
    short, long = (splits_of(corpus, count, 50, seq_length=128) for count in (50, 10**12))
    assert rows(short.train) == [long.train[k].tolist() for k in range(50)]
    others = rows(short.valid) + rows(splits_of(corpus, 50, seq_length=128, seed=1).train)
    assert len({tuple(row) for row in rows(short.train) + others}) == 150
    assert not (tmp_path / "cache").exists()


def test_mock_data_is_in_range_and_learnable(tmp_path):
    tokens = np.array(rows(splits_of(corpus_of(tmp_path, mock_data=True), 300).train))
    assert (tokens.dtype, tokens.shape, tokens.min()) == (np.int64, (300, 17), 0)
    assert 500 < tokens.max() < 1000
    assert 0.8 < np.mean(tokens[:, 1:] == tokens[:, :-1] + 1) < 0.95


def test_the_fingerprint_follows_the_tokens_and_not_the_place(tmp_path, prefix):
    def fingerprint(path, count=100, **options):
        made = splits_of(corpus_of(tmp_path, path), **{"train": 200, **options})
        return made.train.order_fingerprint(count)

    for suffix in (".bin", ".idx"):
        shutil.copy(prefix + suffix, f"{tmp_path}/moved{suffix}")
    same = fingerprint(prefix)
    assert fingerprint(tmp_path / "moved") == fingerprint(prefix, train=250) == same
    changed = [{"seed": 1}, {"seq_length": 15}, {"train": 5000}, {"count": 99}]
    assert same not in [fingerprint(prefix, **options) for options in changed]


def test_the_fingerprint_of_a_huge_count_reaches_its_middle(tmp_path, monkeypatch):
    samples = splits_of(corpus_of(tmp_path, mock_data=True), 10**12).train
    before = samples.order_fingerprint(10**12)
    read = type(samples)._read
    stretch = range(50 * 10**10, 51 * 10**10)
    monkeypatch.setattr(type(samples), "_read", lambda self, k: read(self, k + (k in stretch)))
    assert samples.order_fingerprint(10**12) != before


def test_threads_read_the_same_samples(tmp_path, prefix):
    samples = splits_of(corpus_of(tmp_path, "1", prefix, "2", prefix), 300).train
    with ThreadPoolExecutor(4) as pool:
        read = [row.tolist() for row in pool.map(samples.__getitem__, range(len(samples)))]
    assert read == rows(samples)
    with pytest.raises(IndexError):
        samples[len(samples)]


def test_a_blend_may_need_more_files_than_the_soft_limit(tmp_path):
    paths = [write_documents(tmp_path / f"part{k}", [[[k] * 20]]) for k in range(60)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        samples = splits_of(corpus_of(tmp_path, *paths, split="1"), 60).train
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(row[0] for row in rows(samples)) == list(range(60))


def test_a_shell_pattern_for_both_files_is_one_dataset(tmp_path, prefix):
    both = corpus_of(tmp_path, f"{prefix}.bin", f"{prefix}.idx")
    assert rows(splits_of(both).train) == rows(splits_of(corpus_of(tmp_path, prefix)).train)
