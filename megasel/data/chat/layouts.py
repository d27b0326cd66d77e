"""Turning a row in any of the usual layouts into the messages that a chat template takes."""

import ast
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from megasel.data.files.json_records import MAX_CHARS_OUTSIDE_STRINGS, parse_line
from megasel.data.files.textfiles import TURN_LIST_FIELDS, BadRecord

Message = dict[str, Any]

ASSISTANT = "assistant"
# LLaMA-Factory writes a tool call as a turn of this role, with the call as its JSON text.
CALLING_ROLE = "function_call"
ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", CALLING_ROLE), ASSISTANT),
    **dict.fromkeys(("function", "function_response", "ipython", "observation"), "tool"),
}
ROLES = ("system", "developer", "user", ASSISTANT, "tool")
# Each template reads the assistant's reasoning from one of these, so a message gets them all.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ANSWER_FIELDS = ("completion", "output", "response")
# Alpaca's `input` and Dolly's `context` follow the instruction.
INSTRUCTION_FIELDS = ("instruction", "input", "context")
# These are all the fields of a row that are read.
ROW_FIELDS = (
    *TURN_LIST_FIELDS,
    *INSTRUCTION_FIELDS,
    *ANSWER_FIELDS,
    *("prompt", "system", "history", "tools", "chat_template_kwargs"),
)
LAYOUTS_REMEDY = "give it messages, conversations, prompt and completion, or instruction and output"
MEND = "mend the row"


class Conversation(NamedTuple):
    """One row, in the form that chat templates take."""

    messages: list[Message]
    # These are the indices of the assistant's messages that take a loss.
    answers: list[int]
    # The template also gets these variables, such as `tools`.
    variables: dict[str, Any]


class _Turn(NamedTuple):
    message: Message
    takes_loss: bool


def conversation_of(row: Any) -> Conversation:
    """Return the conversation in a row, or raise `BadRecord`. A null field counts as missing."""
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRecord("not a JSON object", LAYOUTS_REMEDY)
    row = _without_nulls(row)
    turns = _turns_of_row(row)
    has_system_turn = bool(turns) and turns[0].message["role"] == "system"
    if row.get("system") and not has_system_turn:
        turns.insert(0, _text_turn("system", row, "system"))

    answers = [index for index, turn in enumerate(turns) if turn.takes_loss]
    if not answers:
        raise BadRecord("the conversation has no assistant's turn to learn from", MEND)
    variables = _structured(row, "chat_template_kwargs", dict)
    if tools := _structured(row, "tools", list):
        variables = {**variables, "tools": tools}
    # Nothing depends on the turns after the last answer.
    messages = [turn.message for turn in turns[: answers[-1] + 1]]
    return Conversation(messages, answers, variables)


def _turns_of_row(row: dict[str, Any]) -> list[_Turn]:
    """Return the turns of the first layout that the row has."""
    for field in TURN_LIST_FIELDS:
        if row.get(field):
            return list(map(_turn_of, _structured(row, field, list)))
    answer = next((field for field in ANSWER_FIELDS if field in row), None)
    if answer and "instruction" in row:
        parts = [_text(row[field], field) for field in INSTRUCTION_FIELDS if field in row]
        question = "\n\n".join(part for part in parts if part)
        asking = _Turn({"role": "user", "content": question}, takes_loss=False)
        return [*_history(row), asking, _text_turn(ASSISTANT, row, answer)]
    if answer and "prompt" in row:
        prompt = _text_or_turns("user", row, "prompt")
        context = [_Turn(turn.message, takes_loss=False) for turn in prompt]
        return [*_history(row), *context, *_text_or_turns(ASSISTANT, row, answer)]
    present = ", ".join(repr(name[:40]) for name in list(row)[:8]) or "no fields"
    raise BadRecord(f"fits no layout of a conversation (it has {present})", LAYOUTS_REMEDY)


def _history(row: dict[str, Any]) -> list[_Turn]:
    """Return the earlier turns, which some files hold as pairs of a question and an answer."""
    turns = []
    for pair in _structured(row, "history", list):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("'history' is not a list of [question, answer] pairs", MEND)
        for role, text in zip(("user", ASSISTANT), pair, strict=True):
            turns.append(_text_turn(role, {"history": text}, "history"))
    return turns


def _text_or_turns(role: str, row: dict[str, Any], field: str) -> list[_Turn]:
    if isinstance(row[field], list):
        return list(map(_turn_of, row[field]))
    return [_text_turn(role, row, field)]


def _text_turn(role: str, row: Mapping[str, Any], field: str) -> _Turn:
    return _Turn({"role": role, "content": _text(row[field], field)}, role == ASSISTANT)


def _turn_of(given: Any) -> _Turn:
    """Return a turn in the layout of OpenAI, ShareGPT or Gemini as a message."""
    if not isinstance(given, dict):
        raise BadRecord("a turn is not an object", "give it a role and a content")
    message = _without_nulls(given)
    named_role = _take(message, "role", "from")
    spelling = str(named_role).lower()
    role = ROLE_ALIASES.get(spelling, spelling)
    if role not in ROLES:
        problem = "no role" if named_role is None else f"the unknown role {named_role!r:.40}"
        raise BadRecord(f"a turn has {problem}", f"give it one of {', '.join(ROLES)}")

    content = _take(message, "content", "value", "parts")
    calls = _take(message, "tool_calls", "function_call")
    reasoning = _take(message, *REASONING_FIELDS)
    if spelling == CALLING_ROLE and not calls:
        calls, content = content, ""
    if content is None and not calls:
        raise BadRecord(f"a turn of the {role} has no content", MEND)
    # OpenAI's files leave an answer out of the loss with a weight of 0.
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise BadRecord(f"a turn has the weight {weight!r:.40}", "give it 0 or 1")

    message = {"role": role, "content": _content_text(content), **message}
    if calls:
        message["tool_calls"] = _tool_calls(calls)
    if reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, _text(reasoning, "the reasoning"))
    return _Turn(message, takes_loss=role == ASSISTANT and weight == 1)


def _take(message: Message, *spellings: str) -> Any:
    """Remove a field in all its spellings, and return the first value, or None."""
    values = [message.pop(name) for name in spellings if name in message]
    return values[0] if values else None


def _content_text(content: Any) -> str:
    """Return the text of a content, which may be a list of parts."""
    if not isinstance(content, list):
        return "" if content is None else _text(content, "content")
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord("a turn has a part that is not text, such as an image", "take it out")
    return "".join(texts)


def _tool_calls(given: Any) -> list[dict[str, Any]]:
    """Return the calls as transformers has them, with a mapping of arguments under `function`."""
    if isinstance(given, str):
        given = _parse(given, "tool_calls")
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecord("a tool call has no name", MEND)
        arguments = _structured(function, "arguments", dict)
        outer = {"type": "function"} if function is call else _without_nulls(call)
        if call.get("id"):
            outer["id"] = call["id"]
        calls.append({**outer, "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{field!r} is not a string", MEND)
    return value


def _structured(record: Mapping[str, Any], field: str, kind: type) -> Any:
    """Return a list or a mapping, which the field may also hold as text. It is empty if missing."""
    value = record.get(field) or kind()
    if isinstance(value, str):
        value = _parse(value, field)
    if not isinstance(value, kind):
        raise BadRecord(f"{field!r} is not {'a list' if kind is list else 'an object'}", MEND)
    return value


def turns_in_text(text: str) -> list[Any] | None:
    """Return the turns that a table's cell spells out, or None if it holds other text."""
    if not text.startswith("[{"):
        return None
    try:
        turns = _parse(text, "the cell")
        for turn in turns:
            _turn_of(turn)
    except BadRecord:
        return None
    return turns


def _parse(text: str, field: str) -> Any:
    """Parse JSON, or the Python literal that pandas writes into a table for a list."""
    try:
        return parse_line(text, exact_numbers=True)
    except BadRecord as error:
        refusal = BadRecord(f"{field!r} is text that is {error.problem}", MEND)
    if len(text) > MAX_CHARS_OUTSIDE_STRINGS:
        raise refusal
    try:
        # The detour through JSON refuses sets and bytes, and makes lists of tuples.
        return parse_line(json.dumps(ast.literal_eval(text)), exact_numbers=True)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise refusal from None


def _without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}
