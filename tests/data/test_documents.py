import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.data.files import documents, json_records, textfiles
from megasel.data.files.documents import MAX_PARAGRAPH_CHARS, DocumentReader
from megasel.data.files.json_records import MAX_NESTING
from megasel.data.files.listing import find_text_files
from megasel.errors import UserError

PARAGRAPHS = ["\nFirst café,\nsecond line.\n\n \n", "Ne\u2028xt 😀\x0c\x85.\n\n", "Last.\n"]
TEXTS = ["café\r\nau lait", "one\u2028two\x85 😀", "", "last"]
JSON_LINES = "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in TEXTS)
WAYS_TO_SAVE = {
    "plain": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be with mark": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-le without mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip members": lambda text: b"".join(gzip.compress(t.encode()) for t in (text[:9], text[9:])),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text[:9].encode(), 1) + bz2.compress(text[9:].encode()),
    "all at once": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
}


def read(path, data, skip=False, text_documents="file"):
    path.write_bytes(data)
    reader = DocumentReader([path], ["text"], skip, text_documents)
    return [piece.text for (piece,) in reader.read()], reader.bad_lines.skipped


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.quick
def test_however_a_file_is_saved_it_reads_the_same(tmp_path, way):
    save = WAYS_TO_SAVE[way]
    book, text = tmp_path / "mon livre é.txt", "".join(PARAGRAPHS)
    assert read(book, save(text))[0] == [text]
    assert read(book, save(text), text_documents="paragraph")[0] == PARAGRAPHS
    assert read(tmp_path / "data.jsonl", save(JSON_LINES))[0] == TEXTS
    assert read(tmp_path / "no ending", save(JSON_LINES))[0] == TEXTS


@pytest.mark.parametrize(
    "text",
    [
        JSON_LINES.rstrip("\n"),
        "\n" + JSON_LINES.replace("\n", "\n\n \t\n"),
        JSON_LINES.replace("\n", "\n\ufeff"),
        JSON_LINES.replace('"id": 1', '"id": ' + "9" * 5000),
    ],
    ids=["no final newline", "blank lines", "joined files", "long number"],
)
def test_untidy_json_lines_read_the_same(tmp_path, text):
    assert read(tmp_path / "data.jsonl", text.encode())[0] == TEXTS


def nested(depth):
    return b'{"text": "x", "meta": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


BAD_RECORDS = {
    "not valid JSON": b'{"text": "cut o',
    "not valid JSON .Extra data": b'{"text": "a"}{"text": "b"}',
    "no key 'text' .it has 'body'": b'{"body": "x"}',
    "'text' is null": b'{"text": null}',
    "'text' is a number": b'{"text": 3}',
    "'text' is a list": b'{"text": ["a"]}',
    "'text' holds half of a surrogate pair": rb'{"text": "\ud83d"}',
    "not a JSON object": b'["a"]',
    "holds bytes that are not text": b'{"text": "caf\xe9"}',
    "holds a NUL byte": b"\0\0\0\0",
    "nested deeper than the limit": nested(MAX_NESTING + 1),
    "nested deeper": b"[" * 200_000,
}


@pytest.mark.parametrize("problem", BAD_RECORDS)
@pytest.mark.quick
def test_a_bad_line_is_named_or_skipped_and_counted(tmp_path, problem):
    data = b'{"text": "a"}\n\n' + BAD_RECORDS[problem] + b'\n{"text": "b"}\n'
    with pytest.raises(UserError, match=rf"data\.jsonl, line 3: {problem}.*--skip-bad-lines"):
        read(tmp_path / "data.jsonl", data)
    texts, skipped = read(tmp_path / "data.jsonl", data, skip=True)
    assert (texts, skipped) == (["a", "b"], 1)


def test_nesting_at_the_limit_and_brackets_in_text_are_read(tmp_path):
    data = nested(MAX_NESTING)[:-1] + b', "more": []}\n{"text": "' + b"[" * 999 + b'"}'
    assert read(tmp_path / "data.jsonl", data)[0] == ["x", "[" * 999]


def test_a_line_over_the_limit_is_named_or_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_LINE_CHARS", 10)
    data = b"0123456789\n" + b"x" * 35 + b"\nend\n"
    with pytest.raises(UserError, match="line 2: longer than the limit of 10"):
        read(tmp_path / "book.txt", data)
    assert read(tmp_path / "book.txt", data, skip=True)[0] == ["0123456789\nend\n"]


@pytest.mark.parametrize(
    "data",
    [
        "one\ncafé\n".encode("cp1252"),
        "one\n\ud83d!\n".encode("utf-16", "surrogatepass"),
        "one\ntwo".encode("utf-16")[:-1],
    ],
)
def test_undecodable_text_is_named_by_line_or_skipped(tmp_path, data):
    with pytest.raises(UserError, match=r"book\.txt, line 2"):
        read(tmp_path / "book.txt", data)
    texts, skipped = read(tmp_path / "book.txt", data, skip=True)
    assert (texts, skipped) == (["one\n"], 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(JSON_LINES.encode())[:-12], "gzip data is cut off"),
        (b"\xfd7zXZ\0....", "xz data is cut off"),
        (b"\xff\xfe\0\0" + b"\xff" * 4 + "more\n".encode("utf-32-le"), "not valid UTF-32"),
        (b'[\n{"text": "a"},\n{"text": "b"}\n', "line 4: not valid JSON"),
    ],
    ids=["gzip", "xz", "utf-32", "array"],
)
def test_a_file_that_cannot_be_read_on_is_never_skipped(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "data.jsonl", data, skip=True)


@settings(max_examples=100)
@given(st.text(" \n\tab\u2028é", max_size=80))
def test_paragraphs_lose_nothing_and_keep_to_the_limit(tmp_path_factory, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "MAX_PARAGRAPH_CHARS", 12)
        pieces, _ = read(
            tmp_path_factory.getbasetemp() / "any.txt", text.encode(), text_documents="paragraph"
        )
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= 12 for piece in pieces)


@pytest.mark.parametrize("word", ["word\n", "word ", "字"])
def test_text_without_blank_lines_is_still_divided(tmp_path, word):
    pieces, _ = read(
        tmp_path / "book.txt", (word * MAX_PARAGRAPH_CHARS * 3).encode(), text_documents="paragraph"
    )
    assert len(pieces) >= 3
    assert {part for piece in pieces for part in piece.replace("字", " 字").split()} == {
        word.strip()
    }


@settings(max_examples=100)
@given(st.lists(st.text(), max_size=5), st.booleans(), st.sampled_from(sorted(WAYS_TO_SAVE)))
def test_any_texts_survive_json_lines(tmp_path_factory, texts, escape, way):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=escape) + "\n" for text in texts)
    assert read(tmp_path_factory.getbasetemp() / "any.jsonl", WAYS_TO_SAVE[way](lines))[0] == texts


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*BAD_RECORDS.values()][:-1]) | st.binary(max_size=12), max_size=5))
def test_every_line_is_read_or_counted(tmp_path_factory, junk):
    junk = [b"?" + line.replace(b"\n", b"").replace(b"\r", b"") for line in junk]
    data = b"\n".join([b'{"text": "' + b"a" * 600 + b'"}', *junk, b'{"text": "b"}'])
    texts, skipped = read(tmp_path_factory.getbasetemp() / "junk.jsonl", data, skip=True)
    assert (len(texts), skipped) == (2, len(junk))


def test_a_folder_is_read_in_order_and_says_what_it_leaves_out(tmp_path):
    for name in ["b.TXT", "a/z.jsonl.gz", "README.md", ".hidden.txt", ".git/x.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    said = []
    files = find_text_files([str(tmp_path)], said.append)
    assert files == [tmp_path / "a/z.jsonl.gz", tmp_path / "b.TXT"]
    assert "left out 1 of the files" in said[0]
    assert "README.md" in said[0]
    assert said[1] == f"{files[0]} is empty, as are 1 more"


def test_a_link_that_would_repeat_a_folder_is_refused(tmp_path):
    (tmp_path / "a.txt").touch()
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(UserError, match="again leads to a folder that is read already"):
        find_text_files([str(tmp_path)], print)


def test_a_shard_that_starts_with_half_a_record_is_not_taken_for_prose(tmp_path):
    with pytest.raises(UserError, match="line 1"):
        read(tmp_path / "shard_01", JSON_LINES[5:].encode())
    assert read(tmp_path / "shard_01", JSON_LINES[5:].encode(), skip=True)[0] == TEXTS[1:]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Привет, мир\n", "数据 and more\n"])
def test_unmarked_utf_16_that_starts_outside_latin_1_gets_the_remedy(tmp_path, encoding, text):
    with pytest.raises(UserError, match=r"line 1: .*save it as UTF-8 text, or as UTF-16 with a"):
        read(tmp_path / "book.txt", text.encode(encoding))
    assert read(tmp_path / "book.txt", ("\ufeff" + text).encode(encoding))[0] == [text]


def test_only_characters_outside_strings_count_towards_their_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_CHARS_OUTSIDE_STRINGS", 50)
    text = 'He said "[0, 0]" \\' * 20
    assert read(tmp_path / "data", json.dumps({"text": text}).encode())[0] == [text]
    with pytest.raises(UserError, match="line 1: over the limit of 50 characters outside strings"):
        read(tmp_path / "data", json.dumps({"text": "a", "ids": [0] * 20}).encode())


def test_progress_counts_a_file_that_was_read_ahead_once(tmp_path):
    (path := tmp_path / "data.jsonl").write_text('{"text": "a"}\n')
    reader = DocumentReader([path, path], ["text"], False)
    assert [reader.bytes_read for _ in reader.read()] == [14, 28]
    assert reader.bytes_read == 28
