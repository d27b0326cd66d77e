"""Parsing the text that stands in a table's cell for a list or an object.

It is JSON, or what Python prints, as pandas saves it, or what NumPy prints, as `datasets` saves it.
NumPy leaves out commas, and puts `array(...)` around inner lists. `ast.literal_eval` would refuse
most of that, and would silently join the strings in `['a' 'b']`.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from megasel.data.files.json_records import MAX_NESTING, parse_line
from megasel.data.files.textfiles import BadRecord

# Each token costs about a microsecond, so this bounds the time that one cell can take.
MAX_TOKENS = 1 << 20
PYTHON_ESCAPE = r"""\\[\\'"nrtxuU]"""
TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<string>'(?:[^'\\\n]++|{PYTHON_ESCAPE})*+'|"(?:[^"\\\n]++|{PYTHON_ESCAPE})*+")
      | (?P<number>-?[0-9]++(?:\.[0-9]*+)?(?:e[-+]?[0-9]++)?)
      | (?P<constant>None|True|False|nan)
      | (?P<opening>[\[{{(]|array\()
      | (?P<closing>[\]}})])
      | (?P<colon>:)
      | (?P<ignored>,|dtype=[\w<>']++)
      | (?P<other>\.\.\.|.)
    )""",
    re.VERBOSE,
)
CONSTANTS = {"None": "null", "True": "true", "False": "false", "nan": "NaN"}
REMEDY = "save the data as JSON Lines or Parquet"


def parse_printed(text: str) -> Any:
    """Return the value that `text` spells out, or raise `BadRecord`."""
    try:
        return parse_line(text, exact_numbers=True)
    except BadRecord as error:
        refusal = BadRecord(error.problem, "mend the row")
    try:
        as_json = "".join(_json_tokens(text.strip()))
    except (ValueError, SyntaxError):
        raise refusal from None
    try:
        return parse_line(as_json, exact_numbers=True)
    except BadRecord:
        raise refusal from None


def _json_tokens(text: str) -> Iterator[str]:
    """Yield printed text as JSON, with a comma between any two values, or raise `ValueError`."""
    # These are the JSON brackets that will close what is open. That of `array(` is empty.
    closings: list[str] = []
    follows_value = False
    for count, match in enumerate(TOKEN.finditer(text)):
        kind = str(match.lastgroup)
        token = match[kind]
        if count > MAX_TOKENS:
            raise BadRecord(f"over the limit of {MAX_TOKENS:,} values and marks", REMEDY)
        if token == "...":
            raise BadRecord("a list that was shortened with '...' when it was saved", REMEDY)
        if kind == "other" or len(closings) > MAX_NESTING or (kind == "closing" and not closings):
            raise ValueError(token)
        if kind == "ignored":
            continue
        if follows_value and kind not in ("closing", "colon"):
            yield ","
        follows_value = kind not in ("opening", "colon")
        if kind == "opening":
            brackets = {"{": "{}", "array(": ""}.get(token, "[]")
            closings.append(brackets[1:])
            yield brackets[:1]
        elif kind == "closing":
            yield closings.pop()
        elif kind == "string":
            yield json.dumps(ast.literal_eval(token) if "\\" in token else token[1:-1])
        elif kind == "number" and "." in token:
            yield json.dumps(float(token))  # NumPy prints 1.0 as "1.", which JSON does not allow.
        else:
            yield CONSTANTS.get(token, token)
