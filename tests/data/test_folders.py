"""A folder gives each training document once, and nothing that is held out or merely lies there."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megasel.config.data import DataConfig
from megasel.data.files.listing import Listing
from megasel.data.sources import find_blends
from megasel.errors import UserError
from tests.data.helpers import random_documents, write_documents

TEXTS = [f"Document number {n} tells of the river and the mill." for n in range(6)]
COMPRESSORS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def write(name, texts=TEXTS):
    """Into the folder d, in the format of its ending."""
    path = Path("d", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(texts, bytes):
        path.write_bytes(texts)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, pa.schema({"text": pa.string()})) as writer:
            writer.write_table(pa.table({"text": texts}))
    elif path.suffix in (".csv", ".txt"):
        path.write_text("\n".join(["text"] * (path.suffix == ".csv") + texts))
    else:
        path.write_bytes(COMPRESSORS.get(path.suffix[1:], bytes)(lines(texts)))
    return path


def blends(train, said=None, **flags):
    data = DataConfig(train_data_path=tuple(train.split()), **flags)
    return find_blends(data, [].append if said is None else said.append)


def documents(train="d", said=None, **flags):
    sources = blends(train, said, **flags)["--train-data-path"].sources
    return [piece.text for source in sources for (piece,) in source.reader().read()]


def shards(train="d", **flags):
    return [source.prefix.name for source in blends(train, **flags)["--train-data-path"].sources]


def listed(names, path="d", split="train"):
    for name in names:
        write(name, b"x")
    found = Listing(path, split).text_files(print)
    return sorted(str(file.relative_to("d")) for file in found)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_file_beside_its_compressed_twin_is_read_once_and_whole(suffix):
    compressed = write(f"a.jsonl.{suffix}")
    assert documents() == TEXTS
    for size in (None, 100, 0):
        write("a.jsonl", lines(TEXTS)[:size])
        assert documents() == documents(f"d/a.jsonl {compressed}") == TEXTS
    write("a.jsonl", TEXTS[::-1])
    with pytest.raises(UserError, match=r"a\.jsonl and .* hold different data"):
        documents()
    write("a.jsonl")
    compressed.write_bytes(compressed.read_bytes()[:-9])
    assert documents() == TEXTS


@pytest.mark.quick
def test_links_copies_and_other_formats_are_read_once():
    first = write("a.jsonl")
    write("z.jsonl", [TEXTS[0], "It only starts alike."])
    expected = documents()
    assert expected == [*TEXTS, TEXTS[0], "It only starts alike."]
    Path("d/soft.jsonl").symlink_to(first.resolve())
    Path("d/hard.jsonl").hardlink_to(first)
    for name in ["a (1).jsonl", "a.jsonl.gz", "a.csv", "b/x.parquet", "b/y.arrow", "c.jsonl.xz"]:
        write(name)
    Path("d/latest").symlink_to("b")
    assert documents() == documents("d d/a.jsonl ./d/z.jsonl d") == expected


def test_a_sample_and_the_parts_of_a_joined_file_are_not_read_again():
    write("all.jsonl"), write("sample.jsonl", TEXTS[:1])
    assert documents() == TEXTS
    write("0.jsonl", TEXTS[:2]), write("1.jsonl", TEXTS[2:5]), write("2.jsonl", TEXTS[5:])
    write("other.jsonl", [TEXTS[2], "new"])
    assert documents() == [*TEXTS, TEXTS[2], "new"]


@pytest.mark.parametrize(
    "others",
    [
        {"p/0.parquet": TEXTS[:3], "p/1.parquet": TEXTS[3:]},
        {"a.parquet": TEXTS[::-1]},
        {"a.txt": TEXTS},
    ],
    ids=["in shards", "shuffled", "as prose"],
)
def test_two_formats_that_do_not_match_are_refused(others):
    write("a.jsonl")
    for name, texts in others.items():
        write(name, texts)
    with pytest.raises(UserError, match="the same data in two formats") as error:
        documents()
    assert "".join(documents(str(error.value).split("'")[1])).count("Document") == len(TEXTS)


def test_namesakes_with_different_documents_are_both_read():
    write("a.csv", TEXTS[:3]), write("a.jsonl", TEXTS[3:])
    assert documents() == TEXTS


METADATA_FILES = """README.txt readme.en.txt LICENSE.txt LICENSE-APACHE.txt SHA256SUMS.txt
md5sum.txt checksums.json a.jsonl.sha256.txt metadata.json metadata.csv dataset-metadata.json
state.json tokenizer.json vocab.txt merges.txt gpt2-vocab.json generation_config.json README.txt.gz
hashes.txt sha256sum-train.txt README_v2.txt NOTES.txt TERMS.txt LICENSE_DATA.txt"""


@pytest.mark.parametrize("ending", ["txt", "jsonl", "jsonl.gz", "csv", "parquet"])
def test_what_describes_a_corpus_is_not_part_of_it(ending):
    corpus = [f"{name}.{ending}" for name in ("a", "lesson_b2", "licence_plates", "state_fair")]
    assert listed(corpus + METADATA_FILES.split()) == listed([], "d/*") == corpus


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train/00.jsonl.zst", "val.jsonl.zst test.jsonl.zst"),
        ("a.txt b.txt", "Valid.txt dev/a.txt eval_set.txt test1.txt held-out.txt corpus_val.txt"),
        ("wiki.train.txt", "wiki.valid.txt wiki.test.txt"),
        ("wiki.txt", "wiki_test.txt"),
        ("TinyStoriesV2-GPT4-train.txt", "TinyStoriesV2-GPT4-valid.txt"),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz"),
        ("train-00000-of-00001-0a1b2c3d4e5f6a7b.parquet", "test-0-of-1-fedcba9876543210.parquet"),
        ("train_sft-0.parquet train.tsv", "test_sft-0.parquet dev_matched.tsv"),
        ("train_web.jsonl", "val_books.jsonl c4_val_en.jsonl test_wiki.parquet"),
        ("0.jsonl valid_emails.jsonl test_cases.jsonl", "validation-en.jsonl val_books.jsonl"),
        ("0.jsonl", "web_test.jsonl testset.jsonl validation/chunk1/x.jsonl"),
        ("dev/train.txt training.txt", "val/how-to-train-a-dog.txt testing.txt"),
        ("latest.txt blood-test-results.txt contest.jsonl devices.csv train.txt", ""),
        ("turing-test.txt notes.txt dev-notes.txt evaluation.txt Val_Kilmer.txt", ""),
        ("test-0.jsonl test-1.jsonl", ""),
    ],
)
@pytest.mark.quick
def test_files_named_as_held_out_are_not_trained_on(training, held_out):
    expected = sorted(training.split())
    assert listed([*expected, *held_out.split()]) == listed([], "d/**") == expected


def test_held_out_files_are_read_where_they_are_asked_for():
    names = ["train.jsonl", "val.jsonl", "val_extra/a.jsonl", "test.jsonl"]
    assert listed(names, "d/val*") == listed([], "d", "valid") == names[1:3]
    assert listed([], "d/test*") == ["test.jsonl"]
    write("train.jsonl", TEXTS[:3]), write("test.jsonl", TEXTS[3:])
    assert documents("d/train.jsonl d/test.jsonl") == TEXTS


def test_a_saved_dataset_gives_the_files_that_its_state_lists():
    write("dataset_dict.json", b'{"splits": ["train", "test"]}')
    for split, texts in [("train", TEXTS[:4]), ("test", TEXTS[4:])]:
        data = write(f"{split}/data-00000-of-00001.arrow", texts)
        state = {"_data_files": [{"filename": data.name}]}
        write(f"{split}/state.json", json.dumps(state, indent=2).encode())
        write(f"{split}/dataset_info.json", b"{}")
    write("train/cache-0123456789abcdef.arrow", ["mapped"])
    write("train/data-00001-of-00002.arrow", ["of an earlier save"])
    assert documents() == documents("d/train") == TEXTS[:4]
    assert documents("d/test") == TEXTS[4:]
    data.unlink()
    with pytest.raises(UserError, match=r"lists the Arrow file .* missing"):
        documents("d/test")


@pytest.mark.parametrize("name", ["b.jsonl.part", "b.csv.gz.crdownload", "a.jsonl.aria2"])
def test_an_unfinished_download_is_refused(name):
    write("a.jsonl"), write("a.jsonl.part"), write("test.jsonl.part")
    assert documents() == TEXTS
    write(name)
    with pytest.raises(UserError, match=f"{name} shows that the download of .* is unfinished"):
        documents()


@pytest.mark.parametrize("name", ["more.tar.gz", "more.zip"])
def test_an_archive_must_be_unpacked(name):
    write("a.jsonl", TEXTS[:3])
    data = lines(TEXTS[3:])
    if name.endswith(".zip"):
        with zipfile.ZipFile(f"d/{name}", "w") as archive:
            archive.writestr("more/b.jsonl", data)
    else:
        with tarfile.open(f"d/{name}", "w:gz") as archive:
            member = tarfile.TarInfo("more/b.jsonl")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with pytest.raises(UserError, match=r"is a (tar|zip) archive.*unpack it"):
        documents(f"d/{name}", skip_bad_lines=True)
    write("more/b.jsonl", TEXTS[3:4])
    with pytest.raises(UserError, match=r"more/b\.jsonl is not unpacked in full"):
        documents()
    write("more/b.jsonl", TEXTS[3:])
    assert documents() == TEXTS


@pytest.mark.parametrize("flag", ["valid_data_path", "test_data_path"])
@pytest.mark.parametrize("train", ["d", "d/*", "1 d", "d/a.jsonl d/b.jsonl"])
def test_a_file_that_another_flag_names_is_not_trained_on(train, flag):
    write("a.jsonl", TEXTS[:3]), write("b.jsonl", TEXTS[3:]), write("b.jsonl.gz", TEXTS[3:])
    Path("link").symlink_to("d/b.jsonl")
    assert documents(train) == TEXTS
    for name in ("d/b.jsonl", "d/b.jsonl.gz", "link"):
        said = []
        assert documents(train, said, **{flag: (name,)}) == TEXTS[:3]
        assert "left d/b.jsonl" in said[-1]


def test_shards_follow_the_same_rules():
    for seed, name in enumerate(["a", "b", "latest", "web_val_text_document", "test"]):
        write_documents(f"d/{name}", random_documents(5, seed))
    for half in ("bin", "idx"):
        shutil.copy(f"d/a.{half}", f"d/copy.{half}")
        Path(f"d/link.{half}").symlink_to(f"b.{half}")
    write("SHA256SUMS.txt")
    assert shards() == shards("d/*.idx") == shards("d d/b d") == ["a", "b", "latest"]
    assert shards(valid_data_path=("d/link",)) == ["a", "latest"]
    assert shards("d/a d/a") == ["a", "a"]
    write("c.bin.part")
    with pytest.raises(UserError, match="unfinished"):
        shards()
