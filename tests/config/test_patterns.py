import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.config.model import expand_layer_pattern, format_layer_pattern, parse_layer_pattern
from megasel.config.reading import parse_config
from megasel.errors import UserError


@pytest.mark.parametrize(
    ("text", "value"), [("3", 3), ("1", 1), ("([1]*2+[0])*2", [1, 1, 0] * 2), (" 6*[0]", [0] * 6)]
)
def test_windows_go_to_the_layers_that_megatron_gives_them(text, value):
    megatron = pytest.importorskip("megatron.core.transformer.utils")
    flags = ["--num-layers", "6", "--window-size", "7,0", "--window-attn-skip-freq", text]
    expected = tuple(megatron.is_layer_window_attention((7, 0), value, n) for n in range(1, 7))
    assert parse_config(flags).model.windowed_layers == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--no-rope-freq 0",
        "--no-rope-freq [2]",
        "--no-rope-freq [1,0]",
        "--no-rope-freq [1]*4096*4096",
        "--no-rope-freq print(1)",
        "--window-size 5,5",
        "--window-size -2,0",
    ],
)
def test_what_names_no_layers_or_no_causal_window_is_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        parse_config(flags.split())


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("[]()01*+, 9-\0", max_size=12))
def test_any_text_is_refused_or_reads_as_it_is_stored(text):
    try:
        pattern = parse_layer_pattern(text)
    except ValueError:
        return
    assert parse_layer_pattern(pattern) == pattern
    assert (
        pattern.isdecimal()
        or format_layer_pattern(expand_layer_pattern(pattern, 0, True)) == pattern
    )
