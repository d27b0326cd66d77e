import errno
import gzip
import os
import shlex
import signal
import stat
import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest
import sentencepiece
import tokenizers

from megasel.cli.main import main
from megasel.config.data import DataConfig, TokenizerConfig
from megasel.config.reading import read_config
from megasel.data import preprocess as preprocessing
from megasel.data.indexed import IndexedWriter
from tests.data.helpers import (
    corpus_of,
    read_documents,
    rows,
    sentences,
    splits_of,
    write_book,
    write_jsonl,
)

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "100"]
PARAGRAPHS = ["--text-documents", "paragraph"]
# Stops for good after its first batch, so that a signal is sure to find it at work.
STALLING_RUN = """
import sys, time
from megasel.cli.main import main
from megasel.data import preprocess
from megasel.data.indexed import IndexedWriter

def stall(self, *batch, add=IndexedWriter.add):
    add(self, *batch)
    print("at work", flush=True)
    while True:
        time.sleep(0.05)

IndexedWriter.add = stall
preprocess.MIN_BYTES_FOR_WORKERS = 0
sys.exit(main(sys.argv[1:]))
"""


def arguments(source, output, *flags):
    return list(map(str, ["preprocess", "--input", source, "--output-prefix", output, *flags]))


def preprocess(source, output, *flags):
    return main(arguments(source, output, *flags))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.quick
def test_each_key_gets_the_libraries_tokens(tmp_path, sentencepiece_file, capsys):
    records = [{"text": text, "title": text[:5]} for text in [*sentences(20), ""]]
    source = write_jsonl(tmp_path / "data.jsonl", records)
    flags = ["--tokenizer-model", sentencepiece_file, "--json-keys", "text", "title"]
    assert preprocess(source, tmp_path / "new folder/é", *flags, "--append-eod") == 0
    assert preprocess(source, tmp_path / "bare", *flags) == 0
    assert "21 documents (1 empty)" in capsys.readouterr().out
    library = sentencepiece.SentencePieceProcessor(model_file=str(sentencepiece_file))
    for key in ("text", "title"):
        tokens = [library.encode(record[key]) for record in records[:-1]]
        assert read_documents(tmp_path / f"bare_{key}_document") == [[t] for t in tokens] + [[]]
        ended = [[[*t, library.eos_id()]] for t in tokens]
        assert read_documents(tmp_path / f"new folder/é_{key}_document") == [*ended, []]


@pytest.mark.parametrize("kind", ["sentencepiece", "huggingface"])
def test_output_depends_on_neither_workers_nor_batches(
    tmp_path, sentencepiece_file, gpt2_folder, monkeypatch, kind
):
    book = write_book(tmp_path / "book.txt")
    flags = ["--tokenizer-model", sentencepiece_file if kind == "sentencepiece" else gpt2_folder]
    assert preprocess(book, tmp_path / "threads/x", *flags, "--append-eod") == 0
    monkeypatch.setattr(preprocessing, "BATCH_CHARS", 300)
    monkeypatch.setattr(preprocessing, "MIN_BYTES_FOR_WORKERS", 0)
    for workers in (1, 3):
        output = tmp_path / str(workers)
        assert preprocess(book, output / "x", *flags, "--append-eod", "--workers", workers) == 0
        assert contents(output) == contents(tmp_path / "threads")


def test_only_a_large_input_starts_workers(tmp_path, sentencepiece_file, monkeypatch):
    book = write_book(tmp_path / "book.txt")
    flags = ["--tokenizer-model", sentencepiece_file, "--workers", 1]
    with patch.object(preprocessing, "ProcessPoolExecutor", wraps=ProcessPoolExecutor) as pool:
        assert preprocess(book, tmp_path / "small", *flags) == 0
        assert pool.call_count == 0
        monkeypatch.setattr(preprocessing, "MIN_BYTES_FOR_WORKERS", book.stat().st_size)
        assert preprocess(book, tmp_path / "large", *flags) == 0
        assert pool.call_count == 1


def test_the_printed_flags_train_on_what_data_path_makes_of_the_text(tmp_path, capsys):
    folder = tmp_path / "my texts"
    folder.mkdir()
    write_book(folder / "a.txt")
    lines = write_jsonl(tmp_path / "b.jsonl", [{"text": text} for text in sentences(50, seed=1)])
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    assert preprocess(folder, tmp_path / "my data", "--append-eod") == 0
    words = shlex.split(capsys.readouterr().out.partition("train with:")[2])
    _, parsed = read_config(words)
    paths, tokenizer = parsed.build(DataConfig).data_path, parsed.build(TokenizerConfig)
    prepared = corpus_of(tmp_path, *paths, tokenizer=tokenizer)
    direct = corpus_of(tmp_path, folder, tokenizer=TokenizerConfig())
    assert prepared.tokenizer.fingerprint() == direct.tokenizer.fingerprint()
    assert rows(splits_of(prepared).train) == rows(splits_of(direct).train)


def test_bad_lines_stop_the_run_or_are_counted(tmp_path, capsys):
    records = [{"text": "1 2"}, {"text": "1 word"}, {}, {"text": "101"}, {"text": "3"}]
    source = write_jsonl(tmp_path / "ids.jsonl", records)
    assert preprocess(source, tmp_path / "out/x", *NULL) == 2
    assert "ids.jsonl, line 2: NullTokenizer takes ids up to 100" in capsys.readouterr().err
    assert contents(tmp_path / "out") == {}
    assert preprocess(source, tmp_path / "out/x", *NULL, "--skip-bad-lines", "--append-eod") == 0
    assert "skipped 3 bad lines" in capsys.readouterr().out
    assert read_documents(tmp_path / "out/x_text_document") == [[[1, 2, 100]], [[3, 100]]]


def test_training_first_does_not_count_a_bad_line_twice(tmp_path, capsys):
    source = write_jsonl(tmp_path / "data.jsonl", [{"text": "fine"}, {}])
    assert preprocess(source, tmp_path / "x", "--skip-bad-lines") == 0
    assert "skipped 1 bad line:" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [[], NULL])
def test_input_without_text_is_an_error(tmp_path, capsys, flags):
    source = write_jsonl(tmp_path / "data.jsonl", [{"body": "1"}])
    assert preprocess(source, tmp_path / "out/x", "--skip-bad-lines", *flags) == 2
    message = capsys.readouterr().err
    assert "found no text in" in message
    assert "no key 'text'" in message
    assert contents(tmp_path / "out") == {}


def test_an_end_token_is_needed_only_to_append_it(tmp_path, capsys):
    model = tokenizers.models.WordLevel({"?": 0}, unk_token="?")
    tokenizers.Tokenizer(model).save(str(tmp_path / "words.json"))
    flags = [write_book(tmp_path / "a.txt"), tmp_path / "x", "--tokenizer-model"]
    assert preprocess(*flags, tmp_path / "words.json") == 0
    assert preprocess(*flags, tmp_path / "words.json", "--append-eod") == 2
    assert "names no token to end documents" in capsys.readouterr().err


def test_all_flag_problems_come_at_once(capsys):
    assert main(["preprocess", "--worker", "2", "--split-sentences", "--vocab-file", "v"]) == 2
    message = capsys.readouterr().err
    for part in [
        "5 problems",
        "--input is",
        "mean --workers?",
        "--split-sentences",
        "--merge-file",
    ]:
        assert part in message


def test_help_notices_and_progress(tmp_path, capsys, monkeypatch):
    assert main(["preprocess", "--help"]) == 0
    assert "--json-keys KEY" in capsys.readouterr().out
    monkeypatch.setattr(preprocessing, "PROGRESS_SECONDS", 0)
    assert (
        preprocess(write_book(tmp_path / "a.txt"), tmp_path / "x", "--partitions", 4, *PARAGRAPHS)
        == 0
    )
    said = capsys.readouterr().err
    assert "ignoring --partitions" in said
    assert "100% | 300 documents" in said


def test_a_full_disk_keeps_the_earlier_output(tmp_path, capsys, monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert preprocess(write_book(tmp_path / "a.txt"), tmp_path / "out/x") == 0
    before = contents(tmp_path / "out")
    monkeypatch.setattr(IndexedWriter, "add", no_space)
    assert preprocess(write_book(tmp_path / "b.txt", seed=1), tmp_path / "out/x") == 2
    assert "No space left on device; give --output-prefix" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_whole_file_and_no_worker(tmp_path, stop):
    flags = arguments(write_book(tmp_path / "a.txt"), tmp_path / "out/x", "--workers", 2)
    command = [sys.executable, "-c", STALLING_RUN, *flags]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert run.stdout.readline() == "at work\n"
    run.send_signal(stop)
    # Workers share the pipes, so this returns only when they have all gone.
    _, errors = run.communicate(timeout=60)
    assert "Traceback" not in errors
    left = list(contents(tmp_path / "out"))
    assert all(".partial-" in name for name in left)
    assert (run.returncode, len(left)) == ((130, 0) if stop == signal.SIGTERM else (-stop, 2))


@pytest.mark.parametrize("line", ['{"text": "1 2 3"}\n', "1 2 3\n"], ids=["json", "plain"])
def test_memory_does_not_grow_with_the_input(tmp_path, monkeypatch, line):
    def peak(lines):
        (source := tmp_path / "ids").write_text(line * lines)
        tracemalloc.start()
        try:
            assert preprocess(source, tmp_path / "x", *NULL) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(preprocessing, "BATCH_DOCUMENTS", 100)
    monkeypatch.setattr(preprocessing, "BATCH_CHARS", 500)
    monkeypatch.setattr("megasel.data.files.documents.PIECE_CHARS", 100)
    monkeypatch.setattr("shutil.COPY_BUFSIZE", 1024)
    small = peak(1000)
    # Less than keeping one int32 per document would take.
    assert peak(9000) - small < 4 * 8000


def test_a_new_tokenizer_strands_no_earlier_data(tmp_path, capsys):
    pairs = zip(sentences(300), sentences(300, seed=1), strict=True)
    source = write_jsonl(tmp_path / "c.jsonl", ({"text": a, "title": b.upper()} for a, b in pairs))
    command = arguments(source, tmp_path / "web", "--vocab-size", 300)
    assert main(command) == 0
    first = (tmp_path / "web.model").read_bytes()
    assert main([*command, "--json-keys", "title"]) == 2
    assert "web_text_document may need" in capsys.readouterr().err
    assert main([*command, "--vocab-size", "310"]) == 0
    assert (tmp_path / "web.model.1").read_bytes() == first != (tmp_path / "web.model").read_bytes()


@pytest.mark.parametrize(
    ("texts", "flags", "is_marked"),
    [
        (["1 2", "", "3"], ["--append-eod"], False),
        (["1 2", "3"], [], False),
        (["1 100", "", "100"], [], False),
        (["1 100", "3"], [], True),
        (["1 100 2", "3"], ["--append-eod"], True),
        (["100 1", "3 100"], [], True),
        (["1 100"], ["--append-eod"], True),
    ],
)
@pytest.mark.parametrize("batch", [1, 100])
def test_the_index_says_when_end_tokens_do_not_show_the_documents(
    tmp_path, monkeypatch, texts, flags, is_marked, batch
):
    monkeypatch.setattr(preprocessing, "BATCH_DOCUMENTS", batch)
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert preprocess(source, tmp_path / "x", *NULL, *flags) == 0
    assert (tmp_path / "x_text_document.idx").read_bytes().endswith(b"TRUEDOCS") == is_marked


@pytest.mark.parametrize(("start", "ending"), [("", b"\0WHOLEDOC"), ("100 ", b"TRUEDOCSWHOLEDOC")])
def test_a_document_over_many_batches_is_marked_likewise(tmp_path, monkeypatch, start, ending):
    monkeypatch.setattr(preprocessing, "BATCH_DOCUMENTS", 1)
    (tmp_path / "a.txt").write_text(start + "1 2 3\n" * 9000)
    assert preprocess(tmp_path / "a.txt", tmp_path / "x", *NULL, "--append-eod") == 0
    assert (tmp_path / "x_text_document.idx").read_bytes().endswith(ending)
    assert len(read_documents(tmp_path / "x_text_document")) == 1


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_the_output_is_no_more_readable_than_the_input(tmp_path, monkeypatch, mode):
    def add(self, *batch, add=IndexedWriter.add):
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("x*.partial-*"))
        add(self, *batch)

    modes = set()
    monkeypatch.setattr(IndexedWriter, "add", add)
    write_book(tmp_path / "a.txt").chmod(mode)
    umask = os.umask(0o022)
    try:
        assert preprocess(tmp_path / "a.txt", tmp_path / "x", "--vocab-size", 300) == 0
    finally:
        os.umask(umask)
    assert modes == {mode}
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("x*")] == [mode] * 3


@pytest.mark.parametrize("prefix", ["./-x", "./~x", "it's $$ $HOME [a]*/x", "2024"])
def test_the_printed_flags_survive_a_shell(tmp_path, monkeypatch, capsys, prefix):
    monkeypatch.chdir(tmp_path)
    assert preprocess(write_book(tmp_path / "a.txt"), prefix, "--vocab-size", 300) == 0
    line = capsys.readouterr().out.partition("train with:")[2].strip()
    shown = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line}"], text=True)
    _, parsed = read_config(shown.splitlines())
    paths, tokenizer = parsed.build(DataConfig).data_path, parsed.build(TokenizerConfig)
    assert rows(splits_of(corpus_of(tmp_path, *paths, tokenizer=tokenizer)).train)
