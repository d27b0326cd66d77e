"""transformers gives an exported tokenizer the ids that megasel's own gives."""

import json
import random

import pytest
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from megasel.checkpoint.reader import open_checkpoint
from megasel.data.files.documents import DocumentReader
from megasel.data.tokenizers import load_tokenizer
from megasel.data.tokenizers.huggingface import HuggingFaceTokenizer
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer, train_sentencepiece
from megasel.errors import UserError
from megasel.huggingface.tokenizer import export_tokenizer, special_ids
from megasel.runspec.command_line import parse_run
from tests.data.helpers import sentences, write_book
from tests.huggingface.models import (
    PARAGRAPHS,
    QUIET,
    export,
    load_model,
    save_byte_level_tokenizer,
    train_pieces,
)
from tests.huggingface.on_ranks import train_and_save

FRAGMENTS = [" ", "  ", " " * 7, " " * 19, "\n", "\t", "\r\n", "the", "ee", "a", "==", "1234", "é"]
FRAGMENTS += ["数据", "🙂", "<s>", "</s>", "<unk>", "<0x41>", "<sep>", "\N{NO-BREAK SPACE}", "ﬁ"]
LLAMA2 = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


def awkward_texts():
    pick = random.Random(0)
    mixtures = ["".join(pick.choices(FRAGMENTS, k=pick.randint(2, 12))) for _ in range(400)]
    return ["", *FRAGMENTS, *mixtures, *PARAGRAPHS[::4]]


def like_llama2():
    """Llama 2 has every run of 2 to 16 spaces as a piece, and all have the same, lowest score."""
    proto = ModelProto.FromString(train_pieces(**LLAMA2).files["tokenizer.model"])
    runs = {"\N{LOWER ONE EIGHTH BLOCK}" * length for length in range(2, 17)}
    for run in sorted(runs - {piece.piece for piece in proto.pieces}):
        proto.pieces.add(piece=run)
    for piece in proto.pieces:
        piece.score = -1e9 if piece.piece in runs else piece.score
    return SentencePieceTokenizer(proto.SerializeToString())


def in_transformers(tokenizer, folder, model_type="gpt2", warn=pytest.fail):
    for name, data in export_tokenizer(tokenizer, 10_000, warn).files.items():
        (folder / name).write_bytes(data)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return transformers.AutoTokenizer.from_pretrained(folder)


def differing(ours, theirs, texts):
    pairs = zip(texts, ours.encode_batch(texts), theirs(texts)["input_ids"], strict=True)
    return [text for text, one, other in pairs if one != other]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """What megasel trains when it is given no tokenizer."""
    text = tmp_path_factory.mktemp("text") / "topics.txt"
    text.write_text("\n\n".join(PARAGRAPHS), "utf-8")
    return train_sentencepiece(DocumentReader([text], ["text"], False), 1000)


@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "llama", "mistral", "phi3", "arcee", "stablelm", "starcoder2", "nemotron"],
)
def test_the_default_tokenizer_under_every_architecture(own, tmp_path, model_type):
    theirs, texts = in_transformers(own, tmp_path, model_type), awkward_texts()
    assert differing(own, theirs, texts) == []
    assert theirs.batch_decode(own.encode_batch(texts)) == texts
    assert (theirs.eos_token_id, len(theirs)) == (own.eod, own.vocab_size)


def test_llama2_style_also_in_long_runs_of_spaces(tmp_path):
    ours, texts = like_llama2(), awkward_texts()
    theirs = in_transformers(ours, tmp_path, "llama")
    assert differing(ours, theirs, texts) == []
    assert theirs.batch_decode(ours.encode_batch(texts)) == texts


@pytest.mark.parametrize("model_type", ["bpe", "char"])
def test_models_that_normalize(tmp_path, model_type):
    ours = train_pieces(model_type=model_type)
    assert differing(ours, in_transformers(ours, tmp_path), awkward_texts()) == []


@pytest.mark.parametrize(
    "options",
    [
        LLAMA2 | {"user_defined_symbols": ["<sep>", "=="], "pad_id": 3},
        {"model_type": "unigram"},
        {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<sep>"]},
        {"model_type": "unigram", "byte_fallback": True, "character_coverage": 0.98},
    ],
)
def test_others_differ_only_in_the_order_of_equally_likely_pieces(tmp_path, options):
    ours, warnings = train_pieces(**options), []
    theirs, texts = in_transformers(ours, tmp_path, warn=warnings.append), awkward_texts()
    ties = differing(ours, theirs, texts)
    assert len(ties) < (len(texts) / 100 if options["model_type"] == "unigram" else 1)
    assert all(sorted(ours.encode(text)) == sorted(theirs.encode(text)) for text in ties)
    assert all("equally likely" in warning for warning in warnings)


def test_the_comparison_notices_merges_in_another_order(own, tmp_path):
    in_transformers(own, tmp_path)
    document = json.loads((tmp_path / "tokenizer.json").read_text())
    document["model"]["merges"].reverse()
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    assert differing(own, transformers.AutoTokenizer.from_pretrained(tmp_path), awkward_texts())


def test_a_conversion_that_gives_other_ids_for_plain_text_is_refused():
    ours = train_pieces(**LLAMA2, treat_whitespace_as_suffix=True)
    with pytest.raises(UserError, match=r"other ids.*--no-tokenizer"):
        export_tokenizer(ours, 128, pytest.fail)


@pytest.mark.parametrize(
    ("settings", "end"),
    [
        ({}, 0),
        ({"tokenizer_class": "LlamaTokenizer", "eos_token": "<|end|>"}, 1),
    ],
)
def test_a_hugging_face_tokenizer_keeps_its_ids_and_template(tmp_path, settings, end):
    save_byte_level_tokenizer(tmp_path / "source", chat_template="{{ messages }}", **settings)
    ours = HuggingFaceTokenizer.from_name(str(tmp_path / "source"))
    theirs = in_transformers(ours, tmp_path, "llama")
    assert differing(ours, theirs, [*sentences(20), " a <|end|> a"]) == []
    assert (theirs.eos_token_id, theirs.chat_template) == (end, "{{ messages }}")
    assert special_ids(ours)["eos_token_id"] == end


def test_only_qwen2s_own_tokenizer_suits_qwen2(own, tmp_path):
    save_byte_level_tokenizer(tmp_path, tokenizer_class="Qwen2TokenizerFast")
    assert export_tokenizer(
        HuggingFaceTokenizer.from_name(str(tmp_path)), 128, pytest.fail
    ).suits_qwen2
    assert not export_tokenizer(own, 128, pytest.fail).suits_qwen2


def test_raw_text_to_generated_text(tmp_path):
    """With the default model and tokenizer."""
    book, run, output = write_book(tmp_path / "book.txt"), tmp_path / "run", tmp_path / "modèle 1"
    train_and_save(1, {run: f"--data-path {book} --num-layers 1 --seq-length 32 {QUIET}"})
    assert export(run, output) == 0

    ours = open_checkpoint(run, pytest.fail).tokenizer()
    theirs, model = transformers.AutoTokenizer.from_pretrained(output), load_model(output)
    # The book is too short to fill the vocabulary.
    assert len(theirs) == ours.vocab_size < model.config.vocab_size
    assert model.generation_config.eos_token_id == ours.eod
    prompt = theirs("the naïve rank", return_tensors="pt")
    assert prompt["input_ids"].tolist() == [ours.encode("the naïve rank")]
    (tokens,) = model.generate(**prompt, min_new_tokens=8, max_new_tokens=8)
    assert len(tokens) == prompt["input_ids"].numel() + 8
    assert theirs.decode(tokens).startswith("the naïve rank")

    # With no length given and no end token, the pipeline must stop at the last position.
    generate = transformers.pipeline("text-generation", str(output), device="cpu")
    (result,) = generate("the naïve rank", suppress_tokens=[ours.eod], return_tensors=True)
    assert len(result["generated_token_ids"]) == 32

    again = load_tokenizer(parse_run(["--init-from-hf", str(output)], 1).tokenizer)
    assert again.encode_batch(awkward_texts()) == ours.encode_batch(awkward_texts())
    assert again.eod == ours.eod
