import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.config.data import (
    DataConfig,
    TokenizerConfig,
    data_problems,
    parse_blend,
    parse_shares,
)
from megasel.config.reading import read_config


def problems_of(command):
    _, parsed = read_config(command.split())
    return [
        *parsed.problems,
        *data_problems(parsed.build(DataConfig), parsed.build(TokenizerConfig)),
    ]


@pytest.mark.parametrize(
    "command",
    [
        "",
        "--mock-data --vocab-size 8",
        "--mock-data --tokenizer-type NullTokenizer --vocab-size 8 --split 99,1",
        "--data-path 0.3 a 0.7 2024 --vocab-file v --merge-file m",
        "--data-args-path 2024 --split 9,1 --tokenizer-type Llama3Tokenizer --tokenizer-model t",
        "--per-split-data-args-path a",
        "--train-data-path a b --valid-data-path c --tokenizer-type SentencePieceTokenizer",
    ],
)
def test_good_flags_pass(command):
    assert problems_of(command) == []


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("--mock-data", "needs --vocab-size"),
        ("--mock-data --vocab-size 8 --data-path a", "reads no files"),
        ("--mock-data --tokenizer-type SentencePieceTokenizer", "no text to train"),
        ("--data-path a --train-data-path b", "drop it or --train-data-path"),
        ("--valid-data-path a", "needs --train-data-path"),
        ("--train-data-path a --split 9,1", "drop --split"),
        ("--data-args-path a --data-path b", "drop it or --data-path"),
        ("--data-args-path a --per-split-data-args-path b", "names all of the data"),
        ("--per-split-data-args-path a --valid-data-path b", "drop it or --valid-data-path"),
        ("--per-split-data-args-path a --split 9,1", "drop --split"),
        ("--mock-data --vocab-size 8 --data-args-path a", "reads no files"),
        ("--tokenizer-type TikTokenizer --tokenizer-model t", "give HuggingFaceTokenizer, with"),
        ("--tokenizer-type Other", "must be one of SentencePieceTokenizer"),
        ("--data-path 0.5 a b", "before every path or before none"),
        ("--data-path a 0.5 b 0.5", "before every path or before none"),
        ("--data-path 1 a 0 b", "above 0"),
        ("--split 1,1,1,1", "up to three shares"),
        ("--split 0,0", "not all 0"),
        ("--split 9,-1", "up to three shares"),
        ("--split nan", "up to three shares"),
        ("--tokenizer-type NullTokenizer", "needs --vocab-size"),
        ("--tokenizer-type NullTokenizer --vocab-size 8 --tokenizer-model m", "reads no file"),
        ("--tokenizer-type HuggingFaceTokenizer", "needs --tokenizer-model"),
        ("--tokenizer-type Llama2Tokenizer", "needs --tokenizer-model"),
        ("--vocab-file v", "needs both"),
        ("--vocab-file v --merge-file m --tokenizer-model t", "drop --tokenizer-model"),
        ("--tokenizer-type Llama2Tokenizer --tokenizer-model t --vocab-file v", "drop them"),
    ],
)
def test_each_mistake_gets_one_message(command, problem):
    (message,) = problems_of(command)
    assert problem in message


@settings(max_examples=200)
@given(st.text("0123456789.,/ -einfa", max_size=12))
def test_a_split_is_three_usable_shares_or_refused(text):
    try:
        shares = parse_shares(text)
    except ValueError:
        assert list(DataConfig(split=text).problems())
    else:
        assert len(shares) == 3
        assert min(shares) >= 0 < sum(shares)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.floats(1e-9, 1e9), st.text("ab /1.")), min_size=1))
def test_weights_and_paths_come_back(pairs):
    weights, paths = zip(*((weight, f"./{path}") for weight, path in pairs), strict=True)
    words = [word for pair in zip(map(str, weights), paths, strict=True) for word in pair]
    assert parse_blend(words) == (paths, weights)
    assert parse_blend(paths) == (paths, None)
