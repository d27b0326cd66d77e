"""A resumed run ends the documents of plain text where it always did."""

from pathlib import Path

from megasel.checkpoint.manifest import read_manifest
from tests.checkpoint.runs import SMALL, assert_same_run, copy_run, history, into, train
from tests.data.helpers import write_book


def test_format_1_ended_them_at_blank_lines():
    saved = read_manifest(Path(__file__).with_name("formats") / "v1" / "iter_0000002")
    assert saved.text_documents == "paragraph"


def test_paragraphs_outlast_two_saves_without_their_flag(tmp_path):
    book, whole = write_book(tmp_path / "book.txt"), tmp_path / "whole"
    flags = SMALL + f"--data-path {book} --data-cache-path {tmp_path}/cache --save-interval 4 "
    train(flags + "--text-documents paragraph" + into(whole))
    kept, changed = (copy_run(whole, tmp_path / name, through=4) for name in ("kept", "changed"))
    train(flags + "--exit-interval 6" + into(kept))
    train(flags + into(kept))
    assert_same_run(kept, whole)
    run = train(flags + "--text-documents file" + into(changed))
    assert "the data order has changed" in run.outputs[0]
    assert history(changed) != history(whole)
