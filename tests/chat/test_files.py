"""The same conversations must come out of every layout and format, and a bad row must be named."""

import bz2
import gzip
import io
import json
import lzma
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasel.data.chat.layouts import MAX_TURNS, ROW_FIELDS, conversation_of
from megasel.data.chat.reader import ConversationReader
from megasel.data.files.documents import DocumentReader
from megasel.data.files.listing import find_text_files
from megasel.data.files.printed import MAX_TOKENS, parse_printed
from megasel.data.files.textfiles import BadRecord
from megasel.errors import UserError
from tests.data.helpers import write_jsonl

datasets = pytest.importorskip("datasets")
pd = pytest.importorskip("pandas")


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return turn("assistant", "", tool_calls=[call])


def tool(name, **types):
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    return {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": properties}},
    }


def conversation(messages, answers, **variables):
    return [messages, answers, variables]


SYSTEM = turn("system", "Be brief.")
QUESTION = turn("user", "Is it 'naïve',\t\"数据\"?\n\n} { \\n array([1])")
ANSWER = turn("assistant", " No; it's\r\nnot. ")
PLAIN = conversation([SYSTEM, QUESTION, ANSWER], [2])
ASKED, ANSWERED, RULE = QUESTION["content"], ANSWER["content"], SYSTEM["content"]
INSTRUCTION, INPUT = ASKED.split("\n\n")
PLAIN_ROWS = {
    "messages": {"messages": [SYSTEM, QUESTION, ANSWER]},
    "sharegpt": {
        "conversations": [
            {"from": "system", "value": RULE},
            {"from": "human", "value": ASKED},
            {"from": "gpt", "value": ANSWERED},
        ]
    },
    "strings": {"system": RULE, "prompt": ASKED, "completion": ANSWERED},
    "lists": {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
    "alpaca": {"system": RULE, "instruction": INSTRUCTION, "input": INPUT, "output": ANSWERED},
}
ADD = calling("add", {"terms": [1, -2], "big": 2**53 + 1, "scale": 0.5})
FIND = calling("find", {"words": ["a", "b"], "exact": True})
ADDER = tool("add", terms="array", big="integer", scale="number")
FINDER = tool("find", words="array", exact="boolean")
RESULT = turn("tool", "-1")
REASONED = ANSWER | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Hm.")

# Each case has the rows of a file, and the conversations that they hold.
CASES = {name: ([row], [PLAIN]) for name, row in PLAIN_ROWS.items()} | {
    "mixed": ([row for name, row in PLAIN_ROWS.items() if name != "lists"], [PLAIN] * 4),
    "tools": (
        [
            {"messages": [QUESTION, ADD, RESULT, ANSWER | {"thinking": "Hm."}], "tools": [ADDER]},
            {"messages": [QUESTION, ANSWER | {"weight": 0}, QUESTION, FIND], "tools": [FINDER]},
            {"messages": [QUESTION, FIND]},
        ],
        [
            conversation([QUESTION, ADD, RESULT, REASONED], [1, 3], tools=[ADDER]),
            conversation([QUESTION, ANSWER, QUESTION, FIND], [3], tools=[FINDER]),
            conversation([QUESTION, FIND], [1]),
        ],
    ),
    "calls as completions": (
        [
            {"prompt": [QUESTION], "completion": [ADD], "tools": [ADDER]},
            {"prompt": [QUESTION], "completion": [FIND], "tools": [FINDER]},
        ],
        [
            conversation([QUESTION, ADD], [1], tools=[ADDER]),
            conversation([QUESTION, FIND], [1], tools=[FINDER]),
        ],
    ),
    "history": (
        [{"instruction": ASKED, "input": "", "output": ANSWERED, "history": [[ASKED, ANSWERED]]}],
        [conversation([QUESTION, ANSWER] * 2, [1, 3])],
    ),
}


def reader_of(path, skip=False):
    return ConversationReader.of(find_text_files([str(path)], lambda _: None), skip)


def read(path):
    return [json.loads(piece.text) for (piece,) in reader_of(path).read()]


def read_rows(folder, rows):
    return read(write_jsonl(folder / "a.jsonl", rows))


def save_in_every_format(rows, folder):
    """Return the paths of the rows as pandas and `datasets` save them."""
    folder.mkdir()
    lines = write_jsonl(folder / "plain.jsonl", rows)
    (folder / "array.json").write_text(json.dumps(rows, indent=2))
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        (folder / f"packed.jsonl.{suffix}").write_bytes(module.compress(lines.read_bytes()))

    frame = pd.DataFrame(rows)
    frame.to_json(folder / "pandas.jsonl", orient="records", lines=True)
    frame.to_json(folder / "pandas.json", orient="records")
    frame.to_csv(folder / "pandas.csv")
    frame.to_csv(folder / "pandas.tsv", sep="\t", index=False)
    frame.to_parquet(folder / "pandas.parquet")
    frame.to_feather(folder / "pandas.arrow")
    write_jsonl(folder / "with_nan.jsonl", frame.to_dict("records"))

    # The first fills objects with nulls, and the second stores objects that differ as JSON text.
    filled = datasets.Dataset.from_list([{name: row.get(name) for name in frame} for row in rows])
    loaded = datasets.Dataset.from_json(str(lines), cache_dir=str(folder.parent / "cache"))
    for name, dataset in {"filled": filled, "loaded": loaded}.items():
        dataset.to_json(folder / f"{name}.jsonl")
        dataset.to_csv(folder / f"{name}.csv")
        dataset.to_parquet(folder / f"{name}.parquet")
        dataset.save_to_disk(folder / name)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("case", CASES)
def test_every_layout_and_format_gives_the_same_conversations(case, tmp_path, monkeypatch):
    rows, expected = CASES[case]
    # As text, 1 differs from 1.0 and from true.
    wanted = json.dumps(expected, sort_keys=True)
    for path in save_in_every_format(rows, tmp_path / "saved"):
        assert json.dumps(read(path), sort_keys=True) == wanted, path.name
        if path.is_file() and path.suffix not in (".parquet", ".arrow"):
            pipe = SimpleNamespace(buffer=io.BytesIO(path.read_bytes()), isatty=lambda: False)
            monkeypatch.setattr(sys, "stdin", pipe)
            assert read("-") == expected, path.name
        text_reader = DocumentReader(find_text_files([str(path)], lambda _: None), ["text"], True)
        with pytest.raises(UserError, match="give --sft"):
            list(text_reader.read())


def test_a_folder_may_mix_layouts_and_formats(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [[SYSTEM, QUESTION, ANSWER]] * 2)
    pd.DataFrame([PLAIN_ROWS["alpaca"]]).rename(columns=str.title).to_csv(tmp_path / "b.csv")
    pd.DataFrame([PLAIN_ROWS["sharegpt"]]).to_parquet(tmp_path / "c.parquet")
    assert read(tmp_path) == [PLAIN] * 4


def test_arrow_s_json_and_map_types_are_read_as_their_values(tmp_path):
    parts = turn("assistant", [{"type": "text", "text": ANSWERED}])
    lines = write_jsonl(tmp_path / "a.jsonl", [{"messages": [SYSTEM, QUESTION, parts]}])
    dataset = datasets.Dataset.from_json(str(lines), cache_dir=str(tmp_path / "cache"))
    dataset.to_parquet(tmp_path / "json.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    maps = pa.array([PLAIN[0]], pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table({"messages": maps}), tmp_path / "map.parquet")
    for name in ("json.parquet", "saved", "map.parquet"):
        assert read(tmp_path / name) == [PLAIN], name
    # CSV has no types, so nothing shows which of its strings are JSON.
    dataset.to_csv(tmp_path / "json.csv")
    with pytest.raises(UserError, match="line 2: every turn's content looks like JSON"):
        read(tmp_path / "json.csv")


@pytest.mark.parametrize(
    "spelling",
    [
        calling("f", {"a": 1, "b": None}),
        calling("f", '{"a": 1, "b": null}') | {"content": None, "function_call": None},
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1, "b": null}'}},
        {"from": "function_call", "value": '{"name": "f", "parameters": {"a": 1, "b": null}}'},
    ],
)
def test_a_call_keeps_its_arguments_in_any_spelling(spelling, tmp_path):
    expected = conversation([QUESTION, calling("f", {"a": 1, "b": None})], [1])
    assert read_rows(tmp_path, [{"messages": [QUESTION, spelling]}]) == [expected]


def test_a_second_layout_may_repeat_the_first(tmp_path):
    rows = [
        PLAIN_ROWS["messages"] | PLAIN_ROWS["sharegpt"] | PLAIN_ROWS["alpaca"],
        PLAIN_ROWS["messages"] | {"prompt": ASKED},
        PLAIN_ROWS["alpaca"] | {"prompt": f"### Instruction: {ASKED}"},
    ]
    assert read_rows(tmp_path, rows) == [PLAIN] * 3


BAD_ROWS = {
    "fits no layout .*'question', 'answer'": {"question": "a", "answer": "b"},
    "fits no layout .*'prompt'": {"prompt": "a", "completion": ""},
    "not a JSON object": "text",
    "holds whole columns": json.loads(pd.DataFrame([PLAIN_ROWS["strings"]]).to_json()),
    "no assistant's turn": {"messages": [QUESTION]},
    "says nothing in turn 2": {"messages": [QUESTION, turn("assistant", " ")]},
    "unknown role 'critic'": {"messages": [turn("critic", "a"), ANSWER]},
    "not plain text": {"messages": [turn("user", [{"type": "image", "text": "a"}]), ANSWER]},
    "the user calls a tool": {"messages": [ADD | {"role": "user"}, ANSWER]},
    "'arguments' is text that is not valid": {"messages": [QUESTION, calling("f", '{"a": ')]},
    "too large": {"messages": [QUESTION, calling("f", {"a": 10**700})]},
    "both 'messages' and 'response'": {"messages": [QUESTION, ANSWER, QUESTION], "response": "b"},
    "both 'messages' and 'history'": PLAIN_ROWS["messages"] | {"history": [["a", "b"]]},
    "both 'completion' and 'output'": PLAIN_ROWS["strings"] | {"output": "b"},
    "both 'prompt' and 'context'": PLAIN_ROWS["strings"] | {"context": "other"},
    "both 'instruction' and 'prompt'": PLAIN_ROWS["alpaca"] | {"prompt": "other"},
    "both 'content' and 'value'": {"messages": [QUESTION, ANSWER | {"value": "b"}]},
    "another in 'system'": PLAIN_ROWS["messages"] | {"system": "other"},
    "limit of 4,096 turns": {"messages": [QUESTION, ANSWER] * MAX_TURNS},
    "nested deeper": PLAIN_ROWS["messages"] | {"tools": json.loads("[" * 300 + "]" * 300)},
}


@pytest.mark.parametrize("problem", BAD_ROWS)
def test_a_bad_row_stops_the_run_or_is_counted(problem, tmp_path):
    rows = [PLAIN_ROWS["messages"], BAD_ROWS[problem], PLAIN_ROWS["alpaca"]]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    write_jsonl(tmp_path / "a.jsonl", rows)
    for name, unit in {"a.jsonl": "line", "a.json": "record"}.items():
        with pytest.raises(UserError, match=f"{name}, {unit} 2: .*{problem}.*--skip-bad-lines"):
            read(tmp_path / name)
        reader = reader_of(tmp_path / name, skip=True)
        assert [piece.place.number for (piece,) in reader.read()] == [1, 3]
        assert reader.bad_lines.skipped == 1


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": [QUESTION], "completion": "b"}, "may be text"),
        ({"prompt": [QUESTION, turn("critic", "a")], "completion": [ANSWER]}, "unknown role"),
        ({"messages": [QUESTION, ANSWER] * 501}, "shortened with '...'"),
    ],
)
def test_a_cell_that_may_be_misread_is_refused(row, problem, tmp_path):
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    with pytest.raises(UserError, match=f"a.csv, line 2: .*{problem}"):
        read(tmp_path / "a.csv")


def test_an_answer_that_is_json_stays_text(tmp_path):
    answer = '[{"role": "engineer", "content": "a"}]'
    pd.DataFrame([{"prompt": ASKED, "completion": answer}]).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == [conversation([QUESTION, turn("assistant", answer)], [1])]


def test_a_printed_cell_over_the_limit_is_refused():
    with pytest.raises(BadRecord, match="over the limit"):
        parse_printed("[" + "," * 2 * MAX_TOKENS + "]")


def json_values(texts, names):
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
        max_leaves=8,
    )


def with_arrays(value):
    """Return a value with NumPy's arrays for its lists, as pandas gets it from Arrow."""
    if isinstance(value, dict):
        return {name: with_arrays(item) for name, item in value.items()}
    if isinstance(value, list):
        return np.fromiter(map(with_arrays, value), object)
    return value


@given(st.lists(json_values(st.text(), st.text()), max_size=4))
def test_what_json_python_and_numpy_print_is_parsed_back(value):
    for text in (json.dumps(value), str(value), str(with_arrays(value))):
        assert json.dumps(parse_printed(text)) == json.dumps(value)


TURN_NAMES = "role from content value parts tool_calls function name arguments weight thinking"
NAMES = st.sampled_from([*ROW_FIELDS, *TURN_NAMES.split(), "type", "text"])
TEXTS = st.sampled_from(["user", "gpt", "tool", "function_call"]) | st.text("[]{}()'\":, 1a\\")
CHANGES = st.dictionaries(NAMES, json_values(TEXTS, NAMES), max_size=1)


@settings(max_examples=300)
@given(st.sampled_from([rows[0] for rows, _ in CASES.values()]), CHANGES, CHANGES)
def test_any_row_is_refused_or_gives_a_sound_conversation(row, of_row, of_turn):
    if "messages" in row:
        row = row | {"messages": [*row["messages"], ANSWER | of_turn]}
    try:
        messages, answers, _ = conversation_of(row | of_row)
    except BadRecord:
        return
    assert answers[-1] == len(messages) - 1
    assert all(messages[index]["role"] == "assistant" for index in answers)
    assert all(isinstance(message["content"], str) for message in messages)
