"""Folders and patterns of .bin/.idx pairs, and files that hold a blend."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.config.data import DataConfig, parse_blend
from megasel.data.sources import blend_words
from megasel.errors import UserError
from tests.data.helpers import (
    corpus_of,
    random_documents,
    rows,
    splits_of,
    write_book,
    write_documents,
    write_jsonl,
)

NAMES = ["a/z", "part", "part-10", "part-2", "part.v1"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "web [en]/a").mkdir(parents=True)
    for seed, name in reversed(list(enumerate(NAMES))):
        write_documents(tmp_path / "web [en]" / name, random_documents(30 + 10 * seed, seed))
    return tmp_path / "web [en]"


def samples_of(cache, *paths, **flags):
    flags = flags or {"split": "6,2,2"}
    made = splits_of(corpus_of(cache, *paths, **flags), 200, 20, 20)
    return [split and rows(split) for split in (made.train, made.valid, made.test)]


def test_a_folder_or_a_pattern_is_its_prefixes_in_order(tmp_path, folder):
    prefixes = [str(folder / name) for name in NAMES]
    expected = samples_of(tmp_path, *prefixes)
    assert all(expected)
    assert samples_of(tmp_path, *prefixes[::-1]) != expected
    patterns = ["web*", "w*/*", "w*/**/*.idx", "w*/**/*.bin"]
    for path in (folder, f"{folder}/", *(tmp_path / pattern for pattern in patterns)):
        assert samples_of(tmp_path, path) == expected
    assert samples_of(tmp_path, folder / "a", prefixes[1], tmp_path / "w*/part?*[0-9]") == expected
    alone = samples_of(tmp_path, train_data_path=tuple(prefixes))
    assert samples_of(tmp_path, train_data_path=(str(folder),)) == alone


def test_a_folder_of_one_shard_is_that_prefix(tmp_path, folder):
    other = folder / "part"
    expected = samples_of(tmp_path, 3, folder / "a/z", 1, other)
    assert samples_of(tmp_path, 3, folder / "a", 1, other) == expected


def test_shards_share_their_folders_weight_by_size_from_the_first_step(tmp_path):
    """Each shard holds its own number."""
    sizes = {"many": [1, 2, 3, 4] * 10, "few": [10, 30]}
    for first, (name, documents) in zip((0, 100), sizes.items(), strict=True):
        (tmp_path / name).mkdir()
        for number, count in enumerate(documents, first):
            write_documents(tmp_path / name / str(number), [[[number] * 40]] * count)
    corpus = corpus_of(tmp_path, 3, tmp_path / "many", 1, tmp_path / "few", split="1")
    drawn = np.array([row[0] for row in rows(splits_of(corpus, 800).train)])
    assert np.abs(np.cumsum(drawn >= 100) - np.arange(1, 801) / 4).max() <= 1
    counts = Counter(drawn.tolist())
    expected = {k: 6 * size for k, size in enumerate(sizes["many"])} | {100: 50, 101: 150}
    assert counts == pytest.approx(expected, abs=1)


def test_a_tiny_shard_is_left_out_with_a_notice(tmp_path, folder):
    expected = [samples_of(tmp_path, *weight, folder)[:2] for weight in ([], [1])]
    write_documents(folder / "tiny", [[[1, 2]]])
    assert [samples_of(tmp_path, *weight, folder)[:2] for weight in ([], [1])] == expected
    (notice,) = splits_of(corpus_of(tmp_path, folder)).notices
    assert f"the train split leaves out {folder}/tiny" in notice
    with pytest.raises(UserError, match=r"^the train split of .*part\.v1 has"):
        splits_of(corpus_of(tmp_path, folder), seq_length=9999)


@pytest.mark.parametrize("lost", ["part-2.idx", "a/z.bin"])
def test_half_a_pair_is_refused(tmp_path, folder, lost):
    (folder / lost).unlink()
    for path in (folder, tmp_path / "w*/**"):
        with pytest.raises(UserError, match=f"lacks .*{lost}; a shard needs both"):
            corpus_of(tmp_path, path)


def test_notes_a_tokenizer_and_caches_may_lie_beside_the_shards(tmp_path, folder):
    expected = samples_of(tmp_path, folder)
    (folder / "part/cache").mkdir(parents=True)
    for name in ["README.txt", "tokenizer.json", "part/cache/0f-GPTDataset-train-description.txt"]:
        write_book(folder / name)
    corpus_of(folder, write_book(tmp_path / "book.txt"))
    said = []
    assert samples_of(folder, folder, log=said.append, split="6,2,2") == expected
    assert "left out 3 of the files" in said[0]


def test_text_beside_shards_is_refused_and_text_above_them_is_read(tmp_path, folder):
    expected = samples_of(tmp_path, folder / "a")
    write_jsonl(folder / "a/raw.jsonl", [{"text": "the rank"}])
    with pytest.raises(UserError, match=r"both text, such as .*raw\.jsonl, and tokenized") as error:
        corpus_of(tmp_path, folder / "a")
    assert samples_of(tmp_path, str(error.value).split("'")[1]) == expected
    with pytest.raises(UserError, match="both text"):
        corpus_of(tmp_path, tmp_path / "w*")
    (folder / "a/deeper").mkdir()
    for half in folder.glob("a/z.*"):
        half.rename(folder / "a/deeper" / half.name)
    (source,) = corpus_of(tmp_path, folder / "a").datasets
    assert source.files == (folder / "a/raw.jsonl",)


def test_files_of_data_arguments_give_what_the_flags_give(tmp_path, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    Path("blend").write_text("0.7 part-*\n\n0.3\t~/a/z\n", "utf-8-sig", newline="\r\n")
    expected = samples_of(tmp_path, 0.7, "part-*", 0.3, "a/z")
    assert samples_of(tmp_path, data_args_path="blend", split="6,2,2") == expected
    Path("splits").write_text(
        json.dumps({"train": [2, "part", "1", "a"], "valid": "part-2 part-10"})
    )
    flags = {"train_data_path": ("2", "part", "1", "a"), "valid_data_path": ("part-2", "part-10")}
    assert samples_of(tmp_path, per_split_data_args_path="splits") == samples_of(tmp_path, **flags)


@pytest.mark.parametrize(
    ("field", "text", "problem"),
    [
        ("data_args_path", " \n", "lacks a path"),
        ("data_args_path", "0.7 a b", "before every path or before none"),
        ("data_args_path", "nowhere*", "--data-args-path: no file matches"),
        ("per_split_data_args_path", "0.7 a", "is not valid JSON"),
        ("per_split_data_args_path", '{"valid": "a"}', 'has no "train" data'),
        ("per_split_data_args_path", '{"train": "a", "validation": "b"}', "unknown split"),
        ("per_split_data_args_path", '{"train": {"a": 1}}', "not a string or a list"),
    ],
)
def test_a_wrong_file_of_data_arguments_is_named(tmp_path, field, text, problem):
    (tmp_path / "arguments").write_text(text)
    with pytest.raises(UserError, match=problem):
        corpus_of(tmp_path, **{field: str(tmp_path / "arguments")})


SCALARS = st.none() | st.booleans() | st.floats() | st.text("a1 ~\0", max_size=5)
ANY_JSON = SCALARS | st.lists(SCALARS | st.just([]), max_size=4)


@settings(max_examples=100)
@given(st.fixed_dictionaries({"train": ANY_JSON}, optional={"test": ANY_JSON}))
def test_any_json_gives_blends_with_paths_or_is_refused(tmp_path_factory, blends):
    (path := tmp_path_factory.getbasetemp() / "any.json").write_text(json.dumps(blends))
    try:
        found = blend_words(DataConfig(per_split_data_args_path=str(path)))
    except UserError:
        return
    assert "--train-data-path" in found
    assert all(words and all(parse_blend(words)[0]) for words in found.values())
