"""No text is in two splits, in one job or across resumes. Each row has tokens of its own."""

import dataclasses
import json
import random

import numpy as np
import pytest

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.data import held_out, passages
from megasel.data.cache import Cache
from megasel.data.corpus import open_corpus
from megasel.data.indexed import IndexedDataset
from megasel.data.passages import Passages
from megasel.data.sampling.mixing import MixChanges
from megasel.data.sampling.positions import Mix
from megasel.errors import UserError
from megasel.schema import load
from tests.data.helpers import rows, splits_of, write_documents, write_jsonl

ROW_TOKENS, END = 10, 60_000
NULL = TokenizerConfig("NullTokenizer", vocab_size=END)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("megasel.data.cache.os.fsync", lambda _: None)


def tokens_of(row):
    return list(range(row * ROW_TOKENS, (row + 1) * ROW_TOKENS))


def write(path, numbers):
    """Rows as JSON Lines, as plain text or, without an ending, as tokenized data."""
    texts = [" ".join(map(str, tokens_of(row))) for row in numbers]
    if path.suffix == ".jsonl":
        write_jsonl(path, [{"text": text} for text in texts])
    elif path.suffix == ".txt":
        path.write_text("\n".join(texts))
    else:
        write_documents(path, [[[*tokens_of(row), END]] for row in numbers])
    return path.name


def rows_in(samples):
    return {token // ROW_TOKENS for row in rows(samples) for token in row if token != END}


class Run:
    """Jobs that pass on only what a checkpoint does."""

    def __init__(self, folder):
        self.folder, self.saved, self.consumed = folder, None, 0
        self.earlier_paths = []

    def job(self, *paths, test=0, **flags):
        """Read 10 more samples."""
        flags = {"split": "90,10"} | flags if paths else flags
        cache = str(self.folder / "cache")
        data = DataConfig(paths, data_cache_path=cache, full_validation=True, **flags)
        corpus = open_corpus(data, NULL, print, earlier_paths=self.earlier_paths, saved=self.saved)
        remaining_samples = range(self.consumed, self.consumed + 10)
        made = splits_of(
            corpus,
            remaining_samples.stop,
            1,
            test,
            4,
            remaining_samples=remaining_samples,
            saved=self.saved,
        )
        mix = made.mix_at(self.consumed)
        self.warnings = "\n".join(MixChanges(self.saved or mix, mix).warnings())
        self.consumed = remaining_samples.stop
        text = json.dumps(dataclasses.asdict(made.mix_at(self.consumed)))
        self.saved = load(Mix, json.loads(text), "the mix")
        return made

    def apart(self, train, valid, **flags):
        return self.job(train_data_path=(train,), valid_data_path=(valid,), **flags)

    def as_format_2(self):
        unknown = {"checksum": None, "has_earlier_rules": False}
        groups = [[dataclasses.replace(p, **unknown) for p in g] for g in self.saved.groups]
        self.saved = dataclasses.replace(self.saved, groups=groups, history=None)

    @classmethod
    def of_format_2(cls, folder, *paths, **flags):
        run = cls(folder)
        run.earlier_paths = paths or flags.get("train_data_path") or [flags["data_args_path"]]
        run.job(*paths, **flags)
        run.as_format_2()
        return run


@pytest.mark.parametrize("train", ["train.jsonl", "train"])
@pytest.mark.parametrize("valid", ["valid.jsonl", "valid"])
@pytest.mark.quick
def test_validation_skips_the_rows_that_training_has(tmp_path, train, valid):
    write(tmp_path / train, [*range(100), 203, 207, 219])
    made = Run(tmp_path).apart(train, write(tmp_path / valid, range(200, 220)))
    assert rows_in(made.valid) == set(range(200, 220)) - {203, 207, 219}
    assert made.notices == [
        "the validation split leaves out 33 of its 220 tokens, whose text is in another split too"
    ]


def test_control_rows_that_differ_by_one_token_stay(tmp_path):
    write_documents(tmp_path / "train", [[[*tokens_of(row)[:-1], 0, END]] for row in range(50)])
    made = Run(tmp_path).apart("train", write(tmp_path / "valid", range(20)))
    assert (rows_in(made.valid), made.notices) == (set(range(20)), [])


@pytest.mark.parametrize("ending", [".jsonl", ".txt", ""])
def test_a_validation_set_that_training_holds_is_refused(tmp_path, ending):
    train = write(tmp_path / f"all{ending}", range(900))
    valid = write(tmp_path / f"tail{ending}", range(701, 900))
    problem = f"validation data {valid} is also in the training data {train}, so less than one"
    with pytest.raises(UserError, match=problem):
        Run(tmp_path).apart(train, valid)


@pytest.mark.parametrize("first", range(700, 900, 23))
def test_a_chapter_that_both_books_have_is_skipped_wherever_it_starts(tmp_path, first):
    write(tmp_path / "train.txt", range(1000))
    made = Run(tmp_path).apart("train.txt", write(tmp_path / "valid.txt", range(first, 1500)))
    assert set(range(1030, 1499)) <= rows_in(made.valid) <= set(range(1000, 1500))


def test_a_copy_is_refused_however_short_its_rows_are(tmp_path):
    for name in ("train", "valid"):
        write_documents(tmp_path / name, [[[1, 2]]] * 50)
    with pytest.raises(UserError, match="the validation data valid is also"):
        Run(tmp_path).apart("train", "valid")


def test_the_test_split_skips_training_and_validation(tmp_path):
    write(tmp_path / "test", [0, 100, *range(200, 210)])
    train, valid = write(tmp_path / "train", range(50)), write(tmp_path / "valid", range(100, 120))
    made = Run(tmp_path).apart(train, valid, test_data_path=("test",), test=25)
    assert rows_in(made.test) == set(range(200, 210))


def test_a_split_skips_what_another_path_of_the_blend_trains_on(tmp_path):
    whole = write(tmp_path / "whole", range(200))
    best = write(tmp_path / "best", [*range(300, 390), *range(20, 25), *range(390, 395)])
    made = Run(tmp_path).job("1", whole, "1", best)
    assert rows_in(made.valid) == {*range(180, 200), *range(390, 395)}


@pytest.mark.parametrize(
    ("ending", "paths"), [(".jsonl", ["d"]), (".jsonl", ["d/a.jsonl", "d/b.jsonl"]), ("", ["d"])]
)
def test_a_split_skips_what_another_file_of_the_corpus_trains_on(tmp_path, ending, paths):
    (tmp_path / "d").mkdir()
    write(tmp_path / f"d/a{ending}", range(100))
    write(tmp_path / f"d/b{ending}", [*range(200, 292), 5, 17, 292, 293, 294, 295, 200, 30])
    valid = rows_in(Run(tmp_path).job(*paths).valid)
    # A row that one file repeats stays.
    assert valid & {5, 17, 30, 200, 293} == {200, 293}


def test_a_corpus_beside_a_shuffled_copy_is_refused(tmp_path):
    (tmp_path / "d").mkdir()
    write(tmp_path / "d/all.jsonl", range(200))
    write(tmp_path / "d/shuffled.jsonl", random.Random(0).sample(range(200), 150))
    with pytest.raises(UserError, match="validation split of d is also in other files of it"):
        Run(tmp_path).job("d")


def test_a_row_is_the_same_without_its_end_token(tmp_path):
    write_documents(tmp_path / "train", [[tokens_of(row)] for row in range(105)])
    made = Run(tmp_path).apart("train", write(tmp_path / "valid.jsonl", range(100, 120)))
    assert rows_in(made.valid) == set(range(105, 120))


def test_skipped_rows_stay_out_when_their_training_data_is_dropped(tmp_path):
    run, valid = Run(tmp_path), write(tmp_path / "valid", range(98, 120))
    run.apart(write(tmp_path / "first", range(100)), valid)
    made = run.apart(write(tmp_path / "second", range(200, 300)), valid)
    assert rows_in(made.valid) == set(range(100, 120))


EDITS = {
    "the last rows go": range(380),
    "one row crosses": range(399),
    "the first rows go": range(30, 400),
    "rows are added": range(420),
    "the rows are shuffled": random.Random(0).sample(range(400), 400),
    "a fifth is kept": range(0, 360, 5),
}


@pytest.mark.parametrize("witnesses", [held_out.WITNESSES_PER_JOB, 1])
@pytest.mark.parametrize("new_name", ["corpus", "renamed"])
@pytest.mark.parametrize("ending", [".jsonl", ""])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_moves_rows_between_splits_is_refused(
    tmp_path, monkeypatch, edit, ending, new_name, witnesses
):
    monkeypatch.setattr(held_out, "WITNESSES_PER_JOB", witnesses)
    run, numbers = Run(tmp_path), list(EDITS[edit])
    run.job(write(tmp_path / f"corpus{ending}", range(400)))
    with pytest.raises(UserError, match="split"):
        run.job(write(tmp_path / f"{new_name}{ending}", numbers))


@pytest.mark.parametrize("name", ["book.txt", "renamed.txt"])
def test_a_book_that_lost_its_end_is_refused(tmp_path, name):
    run = Run(tmp_path)
    run.job(write(tmp_path / "book.txt", range(2000)))
    with pytest.raises(UserError, match="earlier training split"):
        run.job(write(tmp_path / name, range(3, 1900)))


def test_an_edit_that_moves_no_row_goes_on(tmp_path):
    run = Run(tmp_path)
    run.job(write(tmp_path / "corpus.jsonl", range(400)))
    made = run.job(write(tmp_path / "corpus.jsonl", [999, *range(1, 400)]))
    assert rows_in(made.valid) == set(range(360, 400))
    assert "the contents differ" in run.warnings


def test_rows_that_were_all_rewritten_cannot_be_told_from_new_ones(tmp_path):
    run = Run(tmp_path)
    run.job(write(tmp_path / "corpus.jsonl", range(400)))
    with pytest.raises(UserError, match="If all of it is new, give it a new name"):
        run.job(write(tmp_path / "corpus.jsonl", range(400, 780)))
    run.job(write(tmp_path / "other.jsonl", range(400, 780)))


@pytest.mark.parametrize("split", ["80,20", "95,5", "1"])
def test_another_split_is_refused_also_some_jobs_later(tmp_path, split):
    run, corpus = Run(tmp_path), write(tmp_path / "corpus", range(400))
    run.job(corpus)
    run.job(write(tmp_path / "other", range(400, 800)))
    with pytest.raises(UserError, match="no text may be in both"):
        run.job(corpus, split=split)
    run.job("1", corpus, "2", "other")


def test_the_splits_cannot_trade_their_files(tmp_path):
    run = Run(tmp_path)
    a, b, c = (write(tmp_path / f"{k}.jsonl", range(100 * k, 100 * k + 50)) for k in range(3))
    run.apart(a, b)
    with pytest.raises(UserError, match=f"validation split of {a} now holds"):
        run.apart(c, a)
    with pytest.raises(UserError, match="earlier validation split"):
        run.job(train_data_path=(a, b), valid_data_path=(c,))


@pytest.mark.parametrize(("numbers", "split"), [(range(380), "90,10"), (range(400), "80,20")])
def test_a_checkpoint_of_format_2_is_guarded_too(tmp_path, numbers, split):
    run = Run(tmp_path)
    run.job(write(tmp_path / "corpus", range(400)))
    run.as_format_2()
    with pytest.raises(UserError, match="go on with the data and --split that the run had"):
        run.job(write(tmp_path / "corpus", numbers), split=split)
    run.job(write(tmp_path / "corpus", range(400)))
    assert not run.warnings
    assert [use.split for use in run.saved.history.uses] == ["train", "valid"]


def test_format_2_compares_other_files_with_those_that_it_trained_on(tmp_path):
    a, b, c, new = (write(tmp_path / f"{k}.jsonl", range(100 * k, 100 * k + 100)) for k in range(4))
    cleaned = write(tmp_path / "cleaned.jsonl", range(250))
    run = Run.of_format_2(tmp_path, a, b, c)
    for paths in ([a, b], [cleaned]):
        with pytest.raises(UserError, match="earlier training split"):
            run.job(*paths)
    assert rows_in(run.job(new).valid) == set(range(390, 400))


@pytest.mark.parametrize("name", ["./corpus.jsonl", "renamed.jsonl"])
def test_format_2_cannot_split_other_data_once_its_own_is_gone(tmp_path, name):
    run = Run.of_format_2(tmp_path, write(tmp_path / "corpus.jsonl", range(400)))
    (tmp_path / "corpus.jsonl").unlink()
    write(tmp_path / name, range(380))
    with pytest.raises(UserError, match=r"corpus\.jsonl has changed or is gone"):
        run.job(name)
    run.apart(name, write(tmp_path / "valid.jsonl", range(500, 520)))


def test_format_2_skips_what_its_dropped_training_data_has(tmp_path):
    first, valid = write(tmp_path / "first", range(100)), write(tmp_path / "valid", range(98, 120))
    run = Run.of_format_2(tmp_path, train_data_path=(first,), valid_data_path=(valid,))
    made = run.apart(write(tmp_path / "second", range(200, 300)), valid)
    assert rows_in(made.valid) == set(range(100, 120))


def write_folder_with_held_out_file(folder, first=0):
    folder.mkdir()
    write(folder / "train.jsonl", range(first, first + 100))
    write(folder / "val.jsonl", range(first + 100, first + 200))


@pytest.mark.parametrize("paths", ["{}", "{} e.jsonl", "1 e.jsonl 2 {}"])
def test_format_2_data_that_moves_keeps_its_rules(tmp_path, paths):
    write_folder_with_held_out_file(tmp_path / "d")
    write(tmp_path / "e.jsonl", range(300, 350))
    stays, moves = (Run.of_format_2(tmp_path, *paths.format("d").split()) for _ in range(2))
    expected = [stays.job(*paths.format("d").split()) for _ in range(2)]
    for old, new, unmoved in zip("dm", "mn", expected, strict=True):
        (tmp_path / old).rename(new)
        made, remaining_samples = moves.job(*paths.format(new).split()), range(10, 20)
        assert [made.train[k].tolist() for k in remaining_samples] == rows(unmoved.train)[10:20]
        assert rows(made.valid) == rows(unmoved.valid)
        assert made.train.document_ends(10) is None


def test_a_new_path_in_a_format_2_runs_file_of_paths_has_todays_rules(tmp_path):
    write_folder_with_held_out_file(tmp_path / "old")
    write_folder_with_held_out_file(tmp_path / "new", 200)
    (tmp_path / "paths").write_text("1 old")
    run = Run.of_format_2(tmp_path, data_args_path="paths", split="90,10")
    (tmp_path / "paths").write_text("1 old 1 new")
    made = run.job(data_args_path="paths", split="90,10")
    assert rows_in(made.valid) == {*range(180, 200), *range(290, 300)}


def test_one_changed_token_of_a_large_dataset_is_recognised(tmp_path):
    tokens = np.random.default_rng(0).integers(END, size=(300, 1000))
    write_documents(tmp_path / "large", [[row] for row in tokens.tolist()])
    run, before = Run(tmp_path), IndexedDataset("large").fingerprint()
    run.job("large", split="1")
    stored = np.memmap("large.bin", np.uint16)
    for change, warnings, drawn in ((1, 1, 10), (0, 0, 20), (-1, 0, 20)):
        stored[2000] = int(stored[2000]) + change
        stored.flush()
        run.job("large", split="1")
        assert IndexedDataset("large").fingerprint() == before
        assert run.warnings.count("the contents differ") == warnings
        assert run.saved.positions[0].drawn == drawn


@pytest.mark.parametrize("seed", range(5))
def test_digests_are_the_polynomial_of_each_passage(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(passages, "CHUNK_TOKENS", 50)
    monkeypatch.setattr(passages, "BLOCK_TOKENS", 7)
    pick = np.random.default_rng(seed)
    documents = [pick.integers(3, size=pick.integers(30)).tolist() for _ in range(40)]
    dataset = IndexedDataset(write_documents(tmp_path / "data", [[each] for each in documents]))
    expected = [
        sum((token + 1) * passages.BASE**at for at, token in enumerate(each, start=1)) % 2**64
        if len(each) >= passages.MIN_DOCUMENT_TOKENS
        else 0
        for each in documents
    ]
    assert Passages.of(dataset, Cache(tmp_path / "cache", print)).digests.tolist() == expected


@pytest.mark.quick
def test_what_checkpoints_store_of_a_dataset_stays_as_it_is(tmp_path):
    """Other digests would make every stored run's data look changed."""
    run = Run(tmp_path)
    run.job(
        "1", write(tmp_path / "rows", range(40)), "1", write(tmp_path / "a.txt", range(50, 250))
    )
    assert [each.checksum for each in run.saved.positions] == [
        "2a083b19db2df947",
        "806ea8be76ad1d40",
    ]
