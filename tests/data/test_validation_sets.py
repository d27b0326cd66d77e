import pytest

from megasel.config.data import TokenizerConfig
from megasel.errors import UserError
from tests.data.helpers import corpus_of, rows, splits_of, write_documents


@pytest.fixture
def paths(tmp_path):
    """A prefix and a folder of two shards. Each file holds its own number."""
    (tmp_path / "code").mkdir()
    for number, name in enumerate(["web", "code/web", "code/more"]):
        write_documents(tmp_path / name, [[[number] * 20]] * 10)
    return f"{tmp_path}/web", f"{tmp_path}/code/"


def sets_of(folder, *paths, **flags):
    corpus = corpus_of(folder, *paths, multiple_validation_sets=True, **flags)
    made = splits_of(corpus, train=0, valid=8)
    assert made.valid is None
    return {name: {row[0] for row in rows(each)} for name, each in made.valid_sets.items()}


def test_each_path_is_a_set(tmp_path, paths):
    expected = {"web": {0}, "code": {1, 2}}
    assert sets_of(tmp_path, valid_data_path=paths) == expected
    assert sets_of(tmp_path, 9, paths[0], 1, paths[1], split="1,1") == expected
    named = sets_of(tmp_path, valid_data_path=paths, validation_set_names=("a", "b"))
    assert named == {"a": {0}, "b": {1, 2}}
    alike = paths[0], f"{tmp_path}/code/web"
    assert tuple(sets_of(tmp_path, valid_data_path=alike)) == alike


def test_raw_text_is_not_joined(tmp_path):
    for number in (1, 2):
        (tmp_path / f"{number}.txt").write_text(f"{number} " * 200)
    texts = f"{tmp_path}/1.txt", f"{tmp_path}/2.txt"
    null = TokenizerConfig("NullTokenizer", vocab_size=9)
    assert sets_of(tmp_path, valid_data_path=texts, tokenizer=null) == {"1.txt": {1}, "2.txt": {2}}


def test_mistakes_are_refused_and_idle_flags_named(tmp_path, paths):
    with pytest.raises(UserError, match="drop their weights"):
        sets_of(tmp_path, valid_data_path=("1", paths[0], "2", paths[1]))
    with pytest.raises(UserError, match="one name for each of the 2 validation sets"):
        sets_of(tmp_path, valid_data_path=paths, validation_set_names=("a",))
    with pytest.raises(UserError, match="two validation sets have one name"):
        sets_of(tmp_path, valid_data_path=paths, validation_set_names=("a", "a"))
    for flags in ({"multiple_validation_sets": True}, {"validation_set_names": ("a",)}):
        (notice,) = splits_of(corpus_of(tmp_path, mock_data=True, **flags), valid=8).notices
        assert "has no effect" in notice
