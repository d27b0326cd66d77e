"""Parquet, Zstandard and pipes give the tokens that the same JSON Lines give."""

import gzip
import io
import json
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.cli.main import main
from megasel.config.data import TokenizerConfig
from megasel.data import preprocess as preprocessing
from megasel.data.files import streams
from megasel.data.files.documents import DocumentReader
from megasel.data.files.listing import find_text_files
from megasel.errors import UserError
from tests.data.helpers import corpus_of, rows, sentences, splits_of, write_jsonl
from tests.ranks import ROOT

TEXTS = [*sentences(150), "", "two\r\nlines 😀"]
JSON_LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def zstd_compressed(data):
    """By pyarrow's copy of the library, not by the one that reads it."""
    return pa.compress(data, "zstd", asbytes=True)


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def read(path, data, skip=False, keys=("text",)):
    path.write_bytes(data)
    reader = DocumentReader([path], keys, skip)
    return [piece.text for pieces in reader.read() for piece in pieces]


@pytest.fixture
def pipe_in(monkeypatch):
    """Makes standard input a real pipe, whose first bytes come one by one."""
    opened = []

    def write(end, data):
        with suppress(BrokenPipeError), os.fdopen(end, "wb", buffering=0) as file:
            file.writelines([data[:1], data[1:2], data[2:]])

    def pipe_in(data):
        reading, writing = os.pipe()
        opened.append(os.fdopen(reading))
        monkeypatch.setattr(sys, "stdin", opened[-1])
        threading.Thread(target=write, args=(writing, data), daemon=True).start()
        return f"/dev/fd/{reading}"

    yield pipe_in
    for file in opened:
        file.close()


@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), "dictionary"],
    ids=str,
)
def test_every_kind_of_string_column_is_read(tmp_path, kind):
    column = pa.array(TEXTS).dictionary_encode() if kind == "dictionary" else pa.array(TEXTS, kind)
    columns = {"meta": [{"text": [1]}] * len(TEXTS), "text": column}
    for options in ({}, {"row_group_size": 70, "compression": "zstd", "data_page_version": "2.0"}):
        assert read(tmp_path / "no ending", parquet(columns, **options)) == TEXTS


def test_keys_name_the_columns_in_any_order(tmp_path):
    data = parquet({"a.b": ["1", "2"], "a": [{"b": "x"}] * 2, "title": ["3", "4"]})
    assert read(tmp_path / "x.parquet", data, keys=["title", "a.b"]) == ["3", "1", "4", "2"]


@settings(max_examples=60)
@given(st.lists(st.none() | st.text(), max_size=150), st.integers(1, 100))
def test_any_texts_survive_parquet(tmp_path_factory, texts, group):
    data = parquet({"text": pa.array(texts, pa.string())}, row_group_size=group)
    found = read(tmp_path_factory.getbasetemp() / "any.parquet", data, skip=True)
    assert found == [text for text in texts if text is not None]


@pytest.mark.parametrize(("cell", "problem"), [(None, "is null"), (b"caf\xe9", "holds bytes")])
def test_a_bad_cell_is_named_by_row_or_skipped(tmp_path, cell, problem):
    column = pa.array([b"a"] * 99 + [cell, b"b"]).view(pa.string())
    data = parquet({"text": column}, row_group_size=70)
    with pytest.raises(UserError, match=rf"x\.parquet, row 100: 'text' {problem}.*--skip-bad"):
        read(tmp_path / "x.parquet", data)
    assert read(tmp_path / "x.parquet", data, skip=True) == ["a"] * 99 + ["b"]


def with_a_flipped_bit():
    data = parquet({"text": TEXTS}, compression="none", write_page_checksum=True)
    return data.replace(b"pipeline", b"Pipeline", 1)


def with_a_short_page():
    """The header of its one page counts 2 values, not 3."""
    data = parquet({"text": ["a", "b", "c"]}, use_dictionary=False, data_page_version="1.0")
    return data.replace(b"\x2c\x15\x06", b"\x2c\x15\x04", 1)


WRONG_PARQUET = {
    "gives 2 of its 3 rows": with_a_short_page(),
    "no column 'text'; its text is in 'body'.*--json-keys": parquet({"id": [1], "body": ["a"]}),
    "holds int64 in column 'text'.*give a file with": parquet({"text": [1]}),
    "holds list<.* in column 'text'": parquet({"text": [["a"]]}),
    "has 2 columns named": parquet(pa.table([["a"], ["b"]], names=["text", "text"])),
    "is cut off": parquet({"text": TEXTS})[:-1],
    "is cut off, damaged or not Parquet": b"",
    "damaged.*checksum": with_a_flipped_bit(),
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("problem", WRONG_PARQUET)
def test_wrong_parquet_is_never_skipped(tmp_path, problem):
    with pytest.raises(UserError, match=rf"x\.parquet .*{problem}"):
        read(tmp_path / "x.parquet", WRONG_PARQUET[problem], skip=True)


@pytest.mark.parametrize("kind", ["string", "dictionary"])
def test_a_large_row_group_is_never_held_whole(tmp_path, kind):
    pick = random.Random(0)
    column = pa.array(pick.randbytes(500).hex() for _ in range(40_000))
    column = column.dictionary_encode() if kind == "dictionary" else column
    # pyarrow would write the whole dictionary as one page.
    pq.write_table(pa.table({"text": column}), tmp_path / "x.parquet", use_dictionary=False)
    assert pq.read_metadata(tmp_path / "x.parquet").num_row_groups == 1
    reader = DocumentReader([tmp_path / "x.parquet"], ["text"], False)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = max(pa.total_allocated_bytes() - before for _ in reader.read())
        held += tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert held < column.nbytes / 4


def with_window(data, log):
    """A frame that asks for a window of 2**log bytes, and holds `data` as one raw block."""
    header = b"\x28\xb5\x2f\xfd\0" + bytes([log - 10 << 3])
    return header + (len(data) << 3 | 1).to_bytes(3, "little") + data


SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\4\0\0\0size"
ZSTD_FILES = {
    "one frame": zstd_compressed(JSON_LINES),
    "frames": b"".join(
        map(zstd_compressed, [JSON_LINES[:3], b"", JSON_LINES[3:900], JSON_LINES[900:]])
    ),
    "pzstd": SKIPPABLE_FRAME + zstd_compressed(JSON_LINES) + SKIPPABLE_FRAME,
    "long window": with_window(JSON_LINES, 31),
    "utf-16": zstd_compressed(JSON_LINES.decode().encode("utf-16")),
}


@pytest.mark.parametrize("way", ZSTD_FILES)
def test_however_zstd_packs_a_file_it_reads_the_same(tmp_path, way):
    assert read(tmp_path / "x.jsonl.zst", ZSTD_FILES[way]) == TEXTS


@settings(max_examples=60)
@given(st.integers(4, len(zstd_compressed(JSON_LINES)) - 1), st.booleans())
def test_zstd_that_is_cut_off_anywhere_is_never_skipped(tmp_path_factory, size, is_second):
    data = zstd_compressed(JSON_LINES) * is_second + zstd_compressed(JSON_LINES)[:size]
    with pytest.raises(UserError, match="Zstandard data is cut off or damaged"):
        read(tmp_path_factory.getbasetemp() / "cut.jsonl.zst", data, skip=True)


@pytest.mark.parametrize("data", [b"", b"\x28\xb5", b"\xff" + zstd_compressed(JSON_LINES)[1:]])
def test_zstd_without_its_header_is_never_skipped(tmp_path, data):
    with pytest.raises(UserError, match="Zstandard data is cut off or damaged"):
        read(tmp_path / "x.jsonl.zst", data, skip=True)


@pytest.mark.parametrize("tail", [b"\x28", b"not a frame"])
def test_what_follows_the_last_frame_is_not_dropped(tmp_path, tail):
    with pytest.raises(UserError, match="Zstandard data is cut off or damaged"):
        read(tmp_path / "x.jsonl.zst", zstd_compressed(JSON_LINES) + tail, skip=True)


def test_the_libraries_are_needed_only_for_their_formats(tmp_path, monkeypatch):
    program = (
        "import sys, megasel.data.corpus, megasel.cli.preprocess; "
        "sys.exit(any('pyarrow' in name or 'backports' in name for name in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    data = parquet({"text": TEXTS})
    for name in ("pyarrow", "backports", "compression"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read(tmp_path / "x.parquet", data)
    with pytest.raises(UserError, match=r"backports\.zstd"):
        read(tmp_path / "x.zst", ZSTD_FILES["one frame"])


def test_a_dataset_from_the_hub_gives_its_data_and_nothing_else(tmp_path):
    data = ["data/train-0.parquet", "en/a.jsonl.zst", "en/b.jsonl"]
    others = ["README.md", "LICENSE.txt", "dataset_infos.json", "data/test-0.parquet"]
    for name in [*data, *others, ".gitattributes", ".cache/huggingface/x.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("x")
    said = []
    assert find_text_files([str(tmp_path)], said.append) == [tmp_path / name for name in data]
    assert "left out 3 of the files" in said[0]
    assert "as named like held-out data (data/test-0.parquet)" in said[1]
    assert find_text_files([f"{tmp_path}/**/train-*"], said.append) == [tmp_path / data[0]]
    assert find_text_files([f"{tmp_path}/*.md"], said.append) == [tmp_path / "README.md"]
    assert len(said) == 2


def preprocess(source, output, *flags):
    words = ["--output-prefix", output / "x", "--append-eod", "--input", source, *flags]
    if status := main(["preprocess", *map(str, words)]):
        return status
    return {path.name: path.read_bytes() for path in output.iterdir()}


@pytest.mark.parametrize("trains", [False, True], ids=["given tokenizer", "trained tokenizer"])
def test_preprocess_writes_the_same_from_every_input(tmp_path, sentencepiece_file, pipe_in, trains):
    flags = ["--vocab-size", 300] if trains else ["--tokenizer-model", sentencepiece_file]
    files = {
        "a.jsonl": JSON_LINES,
        "b.zst": zstd_compressed(JSON_LINES),
        "c": parquet({"text": TEXTS}),
    }
    files["control.jsonl"] = JSON_LINES.partition(b"\n")[2]
    outputs = []
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        outputs.append(preprocess(tmp_path / name, tmp_path / f"{name}.out", *flags))
    assert outputs[0] == outputs[1] == outputs[2] != outputs[3]
    for number, data in enumerate(
        [JSON_LINES, gzip.compress(JSON_LINES), zstd_compressed(JSON_LINES)]
    ):
        pipe_in(data)
        assert preprocess("-", tmp_path / str(number), *flags) == outputs[0]
    assert preprocess(pipe_in(JSON_LINES), tmp_path / "named", *flags) == outputs[0]


def test_with_a_tokenizer_a_pipe_is_not_copied(
    tmp_path, sentencepiece_file, pipe_in, monkeypatch, capsys
):
    monkeypatch.delattr(streams.Pipe, "copy_to")
    monkeypatch.setattr(preprocessing, "PROGRESS_SECONDS", 0)
    pipe_in(JSON_LINES)
    assert len(preprocess("-", tmp_path, "--tokenizer-model", sentencepiece_file)) == 2
    assert f"\n{len(TEXTS)} documents | " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "words", "message"),
    [
        (b"", [], "found no text in standard input"),
        (b'{"text": "1"}\n{"text": ', [], "standard input, line 2: not valid JSON"),
        (b'{"text": "1', [], "standard input, line 1: not valid JSON"),
        (b'[\n {\n  "text": "1"\n }\n', [], "standard input, line 5: not valid JSON"),
        (parquet({"text": ["1"]}), [], "Parquet, which cannot be read from a pipe"),
        (b"1", ["-"], "standard input can be read only once"),
        (None, [], "nothing is piped in"),
    ],
    ids=["empty", "cut off", "cut off at once", "array", "parquet", "twice", "closed"],
)
def test_a_wrong_pipe_is_named(tmp_path, pipe_in, monkeypatch, capsys, data, words, message):
    pipe_in(data) if data is not None else monkeypatch.setattr(sys, "stdin", None)
    null = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 9]
    assert preprocess("-", tmp_path, *words, *null) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_training_reads_every_input_and_knows_a_pipe_by_its_content(tmp_path, pipe_in):
    def samples(path):
        tokenizer = TokenizerConfig(vocab_size=300)
        corpus = corpus_of(tmp_path, path, log=said.append, tokenizer=tokenizer, json_key="body")
        (dataset,) = corpus.datasets.values()
        assert (dataset.tokens == corpus.tokenizer.eod).sum() == len(dataset) > 100
        return rows(splits_of(corpus).train)

    said = []
    lines = write_jsonl(tmp_path / "a.jsonl", [{"body": text} for text in TEXTS]).read_bytes()
    (tmp_path / "b.jsonl.zst").write_bytes(zstd_compressed(lines))
    (tmp_path / "c.parquet").write_bytes(parquet({"body": TEXTS}))
    expected = samples(tmp_path / "a.jsonl")
    assert samples(tmp_path / "b.jsonl.zst") == samples(f"{tmp_path}/*.parquet") == expected
    for data, is_same in [(lines, True), (lines, True), (lines * 2, False)]:
        pipe_in(data)
        assert (samples("-") == expected) == is_same
    assert said.count("tokenizing standard input") == 2


def test_several_ranks_cannot_share_a_pipe(tmp_path, monkeypatch):
    launch = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"2 ranks cannot all read standard input.*preprocess"):
        corpus_of(tmp_path, "-")
