"""CSV, TSV, Arrow and JSON arrays give their texts unchanged, and conversations are refused."""

import bz2
import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.data.files import json_records, tables
from megasel.data.files.documents import DocumentReader
from megasel.errors import UserError

TEXTS = [
    "NA",
    "007",
    "",
    'He said "no", twice;\r\nthen\tleft.\n',
    " café 😀 ",
    "null",
    "x" * 200_000,
]
ROWS = [{"id": str(n), "email": f"{n}@example.com", "text": text} for n, text in enumerate(TEXTS)]


def read(path, data, skip=False, keys=("text",)):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    reader = DocumentReader([path], keys, skip)
    return [piece.text for pieces in reader.read() for piece in pieces]


def table(rows=ROWS, **options):
    writer = csv.DictWriter(file := io.StringIO(), rows[0], **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def arrow(rows=ROWS, new=pa.ipc.new_stream, batch_rows=3, **options):
    data = pa.Table.from_pylist(rows) if isinstance(rows, list) else rows
    with new(file := io.BytesIO(), data.schema, **options) as writer:
        writer.write_table(data, batch_rows)
    return file.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FILES = {
    "a.csv": table(),
    "all quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "excel.csv": table().encode("utf-8-sig"),
    "semicolons.csv": table(delimiter=";"),
    "noted.csv": "sep=;\r\n;;\r\n" + table(delimiter=";") + ";;\r\n\r\n",
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "capitals.csv": table().replace("id,email,text", "Id,Email, Text ", 1),
    "a.tsv": table(delimiter="\t"),
    "capitals.psv": table(delimiter="|").replace("text", "Text", 1),
    "excel's unicode.txt": table(delimiter="\t").encode("utf-16"),
    "no ending": table(),
    "a.csv.bz2": bz2.compress(table().encode()),
    "stream.arrow": arrow(),
    "file.arrow": arrow(new=pa.ipc.new_file),
    "a.feather": arrow(new=pa.ipc.new_file, options=pa.ipc.IpcWriteOptions(compression="lz4")),
    "large.arrow": arrow(pa.table({"text": pa.array(TEXTS, pa.large_string())})),
    "view.arrow": arrow(pa.table({"text": pa.array(TEXTS, pa.string_view())})),
    "dictionary.arrow": arrow(pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
    "one line.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps(TEXTS),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "array.gz": gzip.compress(json.dumps(ROWS).encode()),
    "with nan.json": json.dumps([row | {"score": float("nan")} for row in ROWS]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.quick
def test_every_format_gives_the_texts_unchanged(tmp_path, name):
    assert read(tmp_path / name, FILES[name]) == TEXTS


@settings(max_examples=60)
@given(
    st.lists(st.text('ab"\n\r\t,; \\é', max_size=6), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_any_texts_survive_a_table(tmp_path_factory, texts, delimiter, is_first):
    rows = [{"text": text, "id": 1} if is_first else {"id": 1, "text": text} for text in texts]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    assert read(path, table(rows, delimiter=delimiter)) == texts


@settings(max_examples=60)
@given(st.lists(st.text(), max_size=5), st.sampled_from([None, 1]), st.integers(1, 9))
def test_any_texts_survive_an_array_read_in_any_blocks(tmp_path_factory, texts, indent, block):
    data = json.dumps([{"n": 123456, "text": text} for text in texts], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "BLOCK_CHARS", block)
        assert read(tmp_path_factory.getbasetemp() / "any.json", data) == texts


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(tmp_path):
    texts = ['"Whole"', '"Open to the end', 'and a closing one"', '"No," she said']
    data = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert read(tmp_path / "a.tsv", data) == texts


def test_one_column_keeps_its_commas_and_prose_stays_prose(tmp_path):
    assert read(tmp_path / "a.csv", 'text\na, b; c\n"d\ne"\n') == ["a, b; c", "d\ne"]
    assert read(tmp_path / "a.csv", "id,text\n1,text\n") == ["text"]
    for prose in ["text, lies and tape\nmore\n", "text\nmore\n", "[1] A note\n"]:
        assert read(tmp_path / "a.txt", prose) == [prose]


@pytest.mark.parametrize("row", [b"2,too,many", b"short", b"2,caf\xe9"])
def test_a_bad_row_is_named_by_its_line_or_skipped(tmp_path, row):
    data = b'id,text\n1,"a\nb"\n' + row + b"\n3,c\n"
    with pytest.raises(UserError, match=r"a\.csv, line 4: .*--skip-bad-lines"):
        read(tmp_path / "a.csv", data)
    assert read(tmp_path / "a.csv", data, skip=True) == ["a\nb", "c"]


WRONG = {
    "no column 'text'.*'id', 'body'.*--json-keys": ("a.csv", "id;body\n1;a\n"),
    "several columns named": ("a.csv", "text,text\na,b\n"),
    "line 2: not a valid row": ("a.csv", 'id,text\n1,"open\n2,b\n'),
    "no column 'text'; its text is in 'body'": ("a.arrow", arrow([{"body": "a"}])),
    "not Arrow .it lacks the mark": ("a.arrow", arrow()[:-8]),
    "cut off, damaged or not Arrow": ("a.arrow", arrow(new=pa.ipc.new_file)[:-20]),
    "line 1: not valid JSON": ("a.json", json.dumps(ROWS)[:-50]),
    "Nested too deeply": ("a.json", "[" * 200_000),
    "bzip2 data is cut off": ("a.txt.bz2", bz2.compress(b"a") + b"damaged" * 9000),
}


@pytest.mark.parametrize("problem", WRONG)
def test_a_wrong_file_is_never_skipped(tmp_path, problem):
    name, data = WRONG[problem]
    with pytest.raises(UserError, match=problem):
        read(tmp_path / name, data, skip=True)


def test_a_record_over_the_limit_is_refused(tmp_path, monkeypatch):
    for module in (json_records, tables):
        monkeypatch.setattr(module, "MAX_LINE_CHARS", 100_000)
    with pytest.raises(UserError, match="a record of over 100,000 characters"):
        read(tmp_path / "a.json", json.dumps(ROWS), skip=True)
    with pytest.raises(UserError, match="a line over the limit of 100,000 characters"):
        read(tmp_path / "a.csv", table(), skip=True)


@pytest.mark.parametrize("write", [table, json.dumps, lambda rows: arrow(rows, batch_rows=None)])
def test_a_large_file_is_never_held_whole(tmp_path, write):
    pick = random.Random(0)
    data = write([{"id": 1, "text": pick.randbytes(500).hex()} for _ in range(8000)])
    (tmp_path / "data").write_bytes(data.encode() if isinstance(data, str) else data)
    reader = DocumentReader([tmp_path / "data"], ["text"], False)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [max(pa.total_allocated_bytes() - before for _ in reader.read())]
        held.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert sum(held) < len(data) / 8


TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
CHATS = {
    "messages": {"messages": TURNS},
    "conversations": {"conversations": [{"from": "human", "value": "Why?"}]},
    "prompt": {"prompt": TURNS[:1], "completion": TURNS[1:]},
    "completion": {"prompt": "Why?", "completion": "Because."},
    "instruction": {"instruction": "Say why.", "input": "", "output": "Because."},
}
WRITERS = {
    "jsonl": json_lines,
    "json": json.dumps,
    "parquet": parquet,
    "arrow": arrow,
    "csv": table,
}


def test_turns_with_parts_are_conversations(tmp_path):
    chat = {"contents": [{"role": "user", "parts": [{"text": "Why?"}]}]}
    with pytest.raises(UserError, match="chat data"):
        read(tmp_path / "a.jsonl", json_lines([chat]))


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("field", CHATS)
def test_conversations_are_refused_as_such_unless_the_key_has_a_string(tmp_path, field, ending):
    path, write, chat = tmp_path / f"a.{ending}", WRITERS[ending], CHATS[field]
    is_list = isinstance(chat[field], list) and ending != "csv"
    for key in ["text", field] if is_list else ["text"]:
        with pytest.raises(UserError, match=f"chat data .conversations in .*'{field}'") as error:
            read(path, write([chat]), skip=True, keys=[key])
        assert "--sft" in str(error.value)
        assert "--skip-bad-lines" not in str(error.value)
        assert "--json-key" not in str(error.value)
    assert read(path, write([chat | {"text": "rendered"}])) == ["rendered"]
    if ending != "csv":
        with pytest.raises(UserError, match="chat data"):
            read(path, write([chat | {"text": "a"}, chat | {"text": None}]), skip=True)
