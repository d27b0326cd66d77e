"""Turning a row in any of the usual layouts into the messages that a chat template takes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from megasel.data.chat.tools import drop_foreign_arguments, tool_calls_of, tools_of
from megasel.data.chat.values import (
    MEND,
    ambiguity_error,
    as_object,
    checked_text,
    structured_field,
    take_field,
    unpacked,
    without_filler,
    without_nulls,
)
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
# A turn takes no loss if one of these is 0 or false. `weight` is OpenAI's name.
WEIGHT_FIELDS = ("weight", "train", "training", "loss")
TEXT_PART_TYPES = (None, "text", "input_text", "output_text")
# Each answer is rendered with all the turns before it, so the time grows with their square.
MAX_TURNS = 4096
STARTS_LIKE_TURNS = re.compile(r"""\s*\[\s*['"]?\{""")
NAMES_A_ROLE = re.compile(
    rf"""['"](role|from)\\?['"]: ?\\?['"]({"|".join((*ROLES, *ROLE_ALIASES))})\\?['"]""",
    re.IGNORECASE,
)
# These are all the fields of a row that are read.
ROW_FIELDS = (
    *TURN_LIST_FIELDS,
    *INSTRUCTION_FIELDS,
    *ANSWER_FIELDS,
    *("prompt", "system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs"),
)
LAYOUTS_REMEDY = "give it messages, conversations, prompt and completion, or instruction and output"
TYPED_REMEDY = "save the data as JSON Lines or Parquet, which tell the two apart"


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
    """Return the conversation in a row, or raise `BadRecord`.

    A field that is null or empty counts as missing, since tables give all rows the same fields.
    """
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRecord("not a JSON object", LAYOUTS_REMEDY)
    if row and all(isinstance(column, dict) and "0" in column for column in row.values()):
        raise BadRecord("holds whole columns", "save it with pandas' to_json(orient='records')")
    row = {name: value for name, value in without_nulls(row).items() if value not in ("", [])}
    tools = tools_of(row)
    turns = _with_system_turn(_turns_of_row(row), row)
    _check_count(turns)
    _check_holds_all_answers(turns, row)

    answers = [index for index, turn in enumerate(turns) if turn.takes_loss]
    if not answers:
        raise BadRecord("the conversation has no assistant's turn to learn from", MEND)
    # Nothing depends on the turns after the last answer.
    messages = [turn.message for turn in turns[: answers[-1] + 1]]
    for index in answers:
        message = messages[index]
        if not (message["content"].strip() or message.keys() & {"tool_calls", *REASONING_FIELDS}):
            raise BadRecord(f"the assistant says nothing in turn {index + 1}", MEND)
    drop_foreign_arguments(messages, tools)
    variables = without_nulls(structured_field(row, "chat_template_kwargs", dict))
    return Conversation(messages, answers, {**variables, "tools": tools} if tools else variables)


def spells_turns(value: Any) -> bool:
    """Return whether a value is text that looks like a list of turns, as a table's cell may be."""
    is_list = isinstance(value, str) and STARTS_LIKE_TURNS.match(value)
    return bool(is_list and NAMES_A_ROLE.search(value))


# Layouts


def _turns_of_row(row: dict[str, Any]) -> list[_Turn]:
    """Return the turns of the first layout that the row has."""
    for field in TURN_LIST_FIELDS:
        if turns := _listed_turns(row, field):
            if _history(row):
                raise ambiguity_error(field, "history")
            return turns
    answer = next((field for field in ANSWER_FIELDS if field in row), None)
    if answer and "prompt" in row and "instruction" not in row:
        return [*_history(row), *_prompt_and_completion(row, answer)]
    if answer and row.keys() & {"instruction", "input"}:
        return [*_history(row), *_instruction_and_output(row, answer)]
    present = ", ".join(repr(name[:40]) for name in list(row)[:8]) or "only empty fields"
    raise BadRecord(f"fits no layout of a conversation (it has {present})", LAYOUTS_REMEDY)


def _prompt_and_completion(row: dict[str, Any], answer: str) -> list[_Turn]:
    # Either could be text that only looks like turns, but hardly both.
    are_spelled_out = spells_turns(row["prompt"]) and spells_turns(row[answer])

    def turns_in(field: str, role: str) -> list[_Turn]:
        if are_spelled_out or isinstance(row[field], list):
            return _listed_turns(row, field)
        return [_text_turn(role, row, field)]

    prompt = [_Turn(turn.message, takes_loss=False) for turn in turns_in("prompt", "user")]
    for field in INSTRUCTION_FIELDS:
        text = row.get(field)
        if isinstance(text, str) and not any(text in turn.message["content"] for turn in prompt):
            raise ambiguity_error("prompt", field)
    return [*prompt, *turns_in(answer, ASSISTANT)]


def _instruction_and_output(row: dict[str, Any], answer: str) -> list[_Turn]:
    parts = [checked_text(row[field], field) for field in INSTRUCTION_FIELDS if field in row]
    # Many such files also hold the instruction inside Alpaca's own prompt, which is not needed.
    if "prompt" in row and parts[0] not in checked_text(row["prompt"], "prompt"):
        raise ambiguity_error("instruction", "prompt")
    asking = _Turn({"role": "user", "content": "\n\n".join(parts)}, takes_loss=False)
    return [asking, _text_turn(ASSISTANT, row, answer)]


def _with_system_turn(turns: list[_Turn], row: dict[str, Any]) -> list[_Turn]:
    """Return the turns after the system's message that the row has in a field of its own."""
    for field in ("system", "system_prompt"):
        if field in row:
            system = _text_turn("system", row, field)
            if turns[0].message["role"] != "system":
                turns = [system, *turns]
            elif turns[0].message["content"] != system.message["content"]:
                raise BadRecord(f"has a system turn, and another in {field!r}", "keep one of them")
    return turns


def _check_holds_all_answers(turns: list[_Turn], row: dict[str, Any]) -> None:
    """Refuse a row with several layouts, unless the others only repeat the answers in `turns`."""
    fields = [field for field in (*TURN_LIST_FIELDS, *ANSWER_FIELDS) if field in row]
    texts = {turn.message["content"].strip() for turn in turns}
    for field in fields[1:]:
        if field in TURN_LIST_FIELDS or isinstance(row[field], list) or spells_turns(row[field]):
            listed = _listed_turns(row, field)
            answers = [turn.message["content"] for turn in listed if turn.takes_loss]
        else:
            answers = [checked_text(row[field], field)]
        if any(answer.strip() not in texts for answer in answers):
            raise ambiguity_error(fields[0], field)


def _check_count(turns: list[Any]) -> None:
    if len(turns) > MAX_TURNS:
        raise BadRecord(f"over the limit of {MAX_TURNS:,} turns", "break it up")


def _history(row: dict[str, Any]) -> list[_Turn]:
    """Return the earlier turns, which some files hold as pairs of a question and an answer."""
    turns = []
    pairs = structured_field(row, "history", list)
    _check_count(pairs)
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("'history' is not a list of [question, answer] pairs", MEND)
        for role, text in zip(("user", ASSISTANT), pair, strict=True):
            turns.append(_text_turn(role, {"history": text}, "history"))
    return turns


# Turns


def _listed_turns(row: dict[str, Any], field: str) -> list[_Turn]:
    listed = structured_field(row, field, list)
    _check_count(listed)
    given = [as_object(turn, "a turn") for turn in listed]
    if isinstance(row.get(field), str):
        _check_contents_are_not_json(given)
    # A table has filled in the fields that only other turns have, and so also other calls'
    # arguments. Without that sign, an argument that is null is meant to be.
    if any(turn.get("tool_calls", ()) is None for turn in given):
        given = without_filler(given)
    return list(map(_turn_of, given))


def _check_contents_are_not_json(turns: list[dict[str, Any]]) -> None:
    """Refuse a cell in which `datasets` may have saved strings and lists of parts as JSON text."""

    def may_be_json(content: Any) -> bool:
        return unpacked(content) is not content and content.startswith(('"', '[{"'))

    if len(turns) > 1 and all(may_be_json(turn.get("content")) for turn in turns):
        raise BadRecord("every turn's content looks like JSON, but may be text", TYPED_REMEDY)


def _text_turn(role: str, row: Mapping[str, Any], field: str) -> _Turn:
    return _Turn({"role": role, "content": checked_text(row[field], field)}, role == ASSISTANT)


def _turn_of(given: dict[str, Any]) -> _Turn:
    """Return a turn in the layout of OpenAI, ShareGPT or Gemini as a message."""
    message = without_nulls(given)
    named_role = take_field(message, "role", "from")
    spelling = str(named_role).strip().lower()
    role = ROLE_ALIASES.get(spelling, spelling)
    if role not in ROLES:
        problem = "no role" if named_role is None else f"the unknown role {named_role!r:.40}"
        raise BadRecord(f"a turn has {problem}", f"give it one of {', '.join(ROLES)}")

    content = take_field(message, "content", "value", "parts")
    calls = take_field(message, "tool_calls", "function_call")
    reasoning = take_field(message, *REASONING_FIELDS)
    if spelling == CALLING_ROLE and not calls:
        calls, content = content, ""
    calls = tool_calls_of(calls) if calls else []
    if content is None and not calls:
        raise BadRecord(f"a turn of the {role} has no content", MEND)
    if calls and role != ASSISTANT:
        raise BadRecord(f"a turn of the {role} calls a tool", "give the call to the assistant")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    weight = take_field(message, *WEIGHT_FIELDS)
    if weight not in (None, 0, 1):
        raise BadRecord(f"a turn has the weight {weight!r:.40}", "give it 0 or 1")

    message = {"role": role, "content": _content_text(content), **dict(sorted(message.items()))}
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, checked_text(reasoning, "the reasoning"))
    return _Turn(message, takes_loss=role == ASSISTANT and weight != 0)


def _content_text(content: Any) -> str:
    """Return the text of a content, which may be a list of parts."""
    if not isinstance(content, list):
        return "" if content is None else checked_text(content, "content")
    return "".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") in TEXT_PART_TYPES and not part.get("thought"):
        part = part.get("text")
    if not isinstance(part, str):
        raise BadRecord("a turn has a part that is not plain text, such as an image", "take it out")
    return part
