"""Putting a row's tool schemas and tool calls into the form that chat templates take."""

from typing import Any

from megasel.data.chat.values import (
    MEND,
    as_object,
    parse_field,
    structured_field,
    take_field,
    unpacked,
    without_filler,
    without_nulls,
)
from megasel.data.files.json_records import check_nesting
from megasel.data.files.textfiles import BadRecord

# These are the only fields of a tool's schema in which null is a value.
NULLABLE_SCHEMA_FIELDS = ("default", "const")
# A string in these fields of a schema is text, even if it looks like JSON.
FREE_SCHEMA_FIELDS = (*NULLABLE_SCHEMA_FIELDS, "description", "title", "example", "pattern")


def tools_of(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the schemas of the row's tools. `functions` is OpenAI's earlier name for them."""
    listed = structured_field({"tools": take_field(dict(row), "tools", "functions")}, "tools", list)
    schemas = [_unpacked_schema(as_object(tool, "a tool")) for tool in listed]
    check_nesting(schemas)
    return without_filler(schemas, NULLABLE_SCHEMA_FIELDS)


def _unpacked_schema(value: Any) -> Any:
    """Return a schema with values in place of the parts that `datasets` saved as JSON text."""
    if isinstance(value, dict):
        return {
            name: item if name in FREE_SCHEMA_FIELDS else _unpacked_schema(item)
            for name, item in value.items()
        }
    return unpacked(value)


def tool_calls_of(given: Any) -> list[dict[str, Any]]:
    if isinstance(given, str):
        given = parse_field(given, "'tool_calls'")
    return list(map(_tool_call, given if isinstance(given, list) else [given]))


def _tool_call(given: Any) -> dict[str, Any]:
    """Return a call as transformers has it, with a mapping of arguments under `function`."""
    call = without_nulls(as_object(given, "a tool call"))
    function = without_nulls(as_object(call.get("function", call), "a tool call"))
    if not function.get("name") or not isinstance(function["name"], str):
        raise BadRecord("a tool call has no name", MEND)
    given_arguments = take_field(function, "arguments", "parameters", "args", "input")
    arguments = structured_field({"arguments": given_arguments}, "arguments", dict)
    return {
        **({"id": call["id"]} if call.get("id") else {}),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def drop_foreign_arguments(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Drop null arguments that a call's tool does not have, which a table fills in from others."""
    declared = {}
    for tool in tools:
        match tool.get("function", tool):
            case {"name": str(name), "parameters": {"properties": dict(properties)}}:
                declared[name] = properties
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            known = declared.get(function["name"], function["arguments"])
            function["arguments"] = {
                name: value
                for name, value in function["arguments"].items()
                if value is not None or name in known
            }
