"""A model's chat template, run as transformers runs it, and the markers that it puts around turns.

transformers itself is not used, since importing it would cost each worker process seconds.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megasel.config.textfile import read_settings_text
from megasel.data.chat.layouts import ASSISTANT, Message
from megasel.data.files.textfiles import BadRecord
from megasel.data.tokenizers import Tokenizer
from megasel.data.tokenizers.huggingface import HuggingFaceTokenizer, summarize_error, token_text
from megasel.errors import UserError

SETTING = "chat_template"
DATE_FUNCTION = "strftime_now"
OTHER_TEMPLATE_REMEDY = "mend the row, give a --chat-template that takes it"
# A template is given this as a message's text, to show what it puts around that. No filter such as
# `tojson` or `trim` changes digits.
PROBE = "7305918264407193"
QUESTION: Message = {"role": "user", "content": "?"}
PROBE_ANSWER: Message = {"role": ASSISTANT, "content": PROBE}
PROBE_CALL: Message = {
    "role": ASSISTANT,
    "content": "",
    "tool_calls": [
        {"type": "function", "id": "abc123xyz", "function": {"name": PROBE, "arguments": {}}}
    ],
}
TOOL_RESULT: Message = {"role": "tool", "content": "?", "tool_call_id": "abc123xyz"}
# These tags belong to an answer's text, so they are tokens wherever they stand.
REASONING_TAG = re.compile(r"\W*think\W*", re.IGNORECASE)
MATCHES_NOTHING = "(?!)"


def with_chat_template(tokenizer: Tokenizer | None, file: str | None) -> HuggingFaceTokenizer:
    """Return the tokenizer with the template in `file`, if one is given. Refuse one without any.

    The template becomes part of the tokenizer's files, so checkpoints and exports carry it.
    """
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise UserError(
            "conversations need a Hugging Face tokenizer; give a model's name or folder as "
            "--tokenizer-model, or when training as --init-from-hf"
        )
    if file:
        return tokenizer.with_setting(SETTING, read_settings_text(file, "--chat-template"))
    if not tokenizer.settings.get(SETTING):
        raise UserError(
            "the tokenizer has no chat template, as those of base models often do not; give --sft "
            "a --chat-template, such as the chat_template.jinja of the model's instruct version"
        )
    return tokenizer


class ChatTemplate:
    """The template of a tokenizer from `with_chat_template`, on the ISO date `date`, or today."""

    def __init__(self, tokenizer: HuggingFaceTokenizer, date: str | None = None) -> None:
        self.tokenizer = tokenizer
        self._date = date = date or datetime.now().date().isoformat()
        setting = tokenizer.settings[SETTING]
        # A few models have several templates, by name.
        if isinstance(setting, list):
            setting = {entry["name"]: entry["template"] for entry in setting}
        self._sources: dict[str, str] = (
            setting if isinstance(setting, dict) else {"default": setting}
        )
        self._compiled = {name: _compile(text, date) for name, text in self._sources.items()}
        self._special_tokens = {
            name: token_text(value)
            for name, value in tokenizer.settings.items()
            if name.endswith("_token") and isinstance(token_text(value), str)
        }
        self._check_renders_answers()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments, since a compiled template cannot be pickled."""
        return type(self), (self.tokenizer, self._date)

    @property
    def date(self) -> str | None:
        """Return the date if the template reads it, and None otherwise."""
        return self._date if any(DATE_FUNCTION in text for text in self._sources.values()) else None

    def digest(self) -> bytes:
        """Return eight bytes that identify the template and the tokenizer's vocabulary."""
        contents = json.dumps([self._sources, self.tokenizer.vocabulary_id()], sort_keys=True)
        return hashlib.sha256(contents.encode()).digest()[:8]

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], as_prompt: bool = False
    ) -> str:
        """Return the messages as text, or raise `BadRecord`. A prompt opens an answer."""
        if self._takes_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        return self._run(messages, variables, as_prompt)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Return whether a call's arguments must be JSON text, as in DeepSeek's templates."""

        def renders(call: Message) -> bool:
            try:
                return PROBE in self._run([QUESTION, call], {}, as_prompt=False)
            except BadRecord:
                return False

        return not renders(PROBE_CALL) and renders(_with_arguments_as_text(PROBE_CALL))

    def _run(
        self, messages: Sequence[Message], variables: Mapping[str, Any], as_prompt: bool
    ) -> str:
        has_own_for_tools = variables.get("tools") and "tool_use" in self._compiled
        template = self._compiled.get("tool_use" if has_own_for_tools else "default")
        if template is None:
            raise UserError("the tokenizer has no default chat template; give --chat-template")
        context = {"tools": None, "documents": None, **self._special_tokens, **variables}
        context |= {"messages": messages, "add_generation_prompt": as_prompt}
        try:
            return template.render(context)
        except Exception as error:  # A template is a program, and may raise anything.
            problem = f"the chat template fails ({summarize_error(error)})"
            raise BadRecord(problem, OTHER_TEMPLATE_REMEDY) from None

    def _check_renders_answers(self) -> None:
        try:
            if PROBE not in self.render([QUESTION, PROBE_ANSWER], {}):
                raise BadRecord("the chat template leaves out the answer", "")
        except BadRecord as error:
            raise UserError(
                f"for a plain question and its answer, {error.problem}; give --chat-template a "
                "Jinja file that renders `messages`"
            ) from None

    # Markers

    @cached_property
    def markers(self) -> dict[str, int]:
        """Return the tokens that only the template may write, with their ids.

        They are the special tokens, and any other added tokens that stand between plain turns.
        """
        between_turns = self.render([QUESTION, PROBE_ANSWER, QUESTION], {}, as_prompt=True)
        markers = {}
        for token_id, token in self.tokenizer.added_tokens.items():
            text = token.content
            is_word = len(text.strip()) > 1 and not REASONING_TAG.fullmatch(text)
            if is_word and (token.special or text in between_turns):
                markers[text] = token_id
        return markers

    @cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.markers, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or MATCHES_NOTHING)

    @cached_property
    def _closing(self) -> str:
        """Return all that the template writes after the text of a last answer."""
        return self.render([QUESTION, PROBE_ANSWER], {}).rpartition(PROBE)[-1]

    @cached_property
    def _after_end_token(self) -> str | None:
        """Return the part of `_closing` after the token that ends a turn, or None without one."""
        markers = list(self.marker_pattern.finditer(self._closing))
        if not markers:
            return None
        # Command R7B closes the response with one marker, and the turn with a second. Phi's second
        # marker ends the whole text instead, so an earlier turn does not have it.
        in_history = self.render([QUESTION, PROBE_ANSWER, QUESTION], {}).rpartition(PROBE)[-1]
        has_only_markers = not self.marker_pattern.sub("", self._closing).strip()
        all_close_the_turn = has_only_markers and in_history.startswith(self._closing)
        return self._closing[markers[-1 if all_close_the_turn else 0].end() :]

    def ended(self, answer: str, before_tool_result: bool) -> str:
        """Return a rendered answer so that it ends with the token that ends its turn."""
        if self._after_end_token is not None:
            return answer.removesuffix(self._after_end_token)
        return answer + (self._end_before_result if before_tool_result else self._end_before_user)

    @cached_property
    def _end_before_user(self) -> str:
        return self._missing_end(PROBE_ANSWER, QUESTION)

    @cached_property
    def _end_before_result(self) -> str:
        return self._missing_end(PROBE_CALL, TOOL_RESULT)

    def _missing_end(self, answer: Message, following: Message) -> str:
        """Return the token that ends `answer`, for a template that writes none after it."""
        # In GLM, the next role's marker ends the turn.
        with suppress(BadRecord):
            with_following = self.render([QUESTION, answer, following], {}).partition(PROBE)[-1]
            rest_of_answer = self.render([QUESTION, answer], {}).partition(PROBE)[-1]
            if marker := self.marker_pattern.match(with_following.removeprefix(rest_of_answer)):
                return marker[0]
        if self.tokenizer.eod is None:
            raise UserError(
                "the chat template ends a turn with no special token, and the tokenizer has no "
                "end token, so the model could not learn to stop; give another --chat-template"
            )
        return self.tokenizer.decode([self.tokenizer.eod])

    def end_tokens(self) -> list[int]:
        """Return the tokens with which an answer or a tool call ends, and generation must stop."""
        tokens = []
        for answer in (PROBE_ANSWER, PROBE_CALL):
            with suppress(BadRecord):
                text = self.render([QUESTION, answer], {})
                if PROBE in text:
                    ended = self.ended(text, before_tool_result=answer is PROBE_CALL)
                    tokens += [token for end, token in self.markers.items() if ended.endswith(end)]
        return list(dict.fromkeys(tokens))


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = _to_json(call["function"]["arguments"])
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}


def _compile(source: str, date: str) -> Template:
    environment = _Sandbox()
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals[DATE_FUNCTION] = datetime.fromisoformat(date).strftime
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise UserError(
            f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}; mend "
            "it, or give another --chat-template"
        ) from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with transformers' settings. It remembers which attributes are safe.

    That depends only on an object's type, and checking it takes a third of a rendering's time.
    """

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = (type(obj), attr)
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]


class _GenerationTag(Extension):
    """Renders the body of transformers' `generation` blocks as it is. `turns.py` needs no tags."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Stand in for Jinja's own filter, which would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
