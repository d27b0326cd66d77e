"""A run that began before checkpoint format 3 keeps the tokens that it had."""

import gzip
import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pytest

from megasel.config.data import DataConfig, TokenizerConfig
from megasel.data.corpus import open_corpus
from megasel.errors import UserError
from tests.data.helpers import rows, sentences, splits_of, write_book, write_documents, write_jsonl

# The flags, and a digest of the first training samples as megasel gave them with format 2.
RUNS = {
    "folder": (
        {"train_data_path": ("text",), "valid_data_path": ("text/b.jsonl",)},
        "e69d7f636ad90ba4",
    ),
    "packed": ({"data_path": ("packed",)}, "16dc0b2860c98cbe"),
    "pattern": ({"data_path": ("text/*.jsonl*",)}, "689520b0d3c29680"),
    "joined": ({"data_path": ("text/b.jsonl", "text", "text/b.jsonl")}, "e3e1b3d6b7762e06"),
    "table": ({"data_path": ("text/c.csv",)}, "63481651dacfcd83"),
    "array": ({"data_path": ("array",)}, "e574514e9cc1f0ea"),
    "chat": ({"data_path": ("chat.jsonl",), "skip_bad_lines": True}, "a18fd7ccefdf36ce"),
    "shards": (
        {"train_data_path": ("shards",), "valid_data_path": ("shards/b",)},
        "19add193ab0ff9b0",
    ),
}


def write_data():
    def records(seed):
        return [{"text": text} for text in sentences(30, seed)]

    for folder in ("text", "packed", "shards"):
        Path(folder).mkdir()
    for seed, name in enumerate(["README.txt", "SHA256SUMS.txt", "valid.txt"]):
        for folder in ("text", "packed"):
            write_book(Path(folder, name), 10, seed)
    lines = write_jsonl(Path("text/b.jsonl"), records(3)).read_bytes()
    Path("text/b.jsonl.gz").write_bytes(gzip.compress(lines))
    Path("text/c.csv").write_text("id,text\n" + "".join(f"1,{t}\n" for t in sentences(30)), "utf-8")
    write_jsonl(Path("packed/a.jsonl"), records(3)[:9])
    for name in ("a.jsonl.zst", "b.jsonl.zst", "c.jsonl.zstd"):
        Path("packed", name).write_bytes(pa.compress(lines, "zstd", asbytes=True))
    Path("array").write_text(json.dumps(records(4), indent=1))
    write_jsonl(Path("chat.jsonl"), [*records(5), {"prompt": "a", "completion": "b"}])
    for seed, name in enumerate(["a", "b", "val"]):
        write_documents(f"shards/{name}", [[[seed, n] * 9] for n in range(30)])
    Path("shards/notes.csv").write_text("text\na\n")


def digest(flags, **options):
    data = DataConfig(**flags, data_cache_path="cache")
    corpus = open_corpus(data, TokenizerConfig("NullTokenizer", vocab_size=255), print, **options)
    return hashlib.sha256(str(rows(splits_of(corpus, 200).train)).encode()).hexdigest()[:16]


def encode_as_bytes(monkeypatch):
    """So that the digests depend on no library's way of training a tokenizer."""
    null = "megasel.data.tokenizers.base.NullTokenizer"
    monkeypatch.setattr(f"{null}.refusal", lambda self, texts: None)
    monkeypatch.setattr(
        f"{null}.encode_batch", lambda self, texts, threads=1: [list(t.encode()) for t in texts]
    )


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.quick
def test_earlier_paths_give_the_earlier_samples(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    encode_as_bytes(monkeypatch)
    write_data()
    flags, expected = RUNS[run]
    paths = flags.get("data_path") or flags["train_data_path"]
    assert digest(flags, earlier_paths=paths) == expected
    if run in ("chat", "shards"):
        with pytest.raises(UserError, match=r"chat data|holds both text"):
            digest(flags)
    else:
        assert digest(flags) != expected
