"""Finding the assistant's text in a rendered conversation, with no help from the template.

An answer is what the template adds to the prompt that inference would give the model. As long as
each prompt starts with all the text so far, the answers share one transcript. A prompt that
rewrites earlier turns, as when Qwen3 drops old reasoning, starts another.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

from megasel.data.chat.layouts import REASONING_FIELDS, Conversation, Message
from megasel.data.chat.template import (
    OTHER_TEMPLATE_REMEDY,
    PROBE,
    PROBE_ANSWER,
    ChatTemplate,
)
from megasel.data.files.textfiles import BadRecord

# This is a tag that opens reasoning, perhaps with a word such as "thought", and one that closes it.
EMPTY_REASONING = re.compile(r"\s*<[^<>]+>\w*\s*<[^<>]+>\s*")


class Span(NamedTuple):
    """The characters of one answer, up to the end of the token that ends it."""

    start: int
    stop: int
    # Whether the text before it is the very prompt that inference gives the model.
    follows_prompt: bool


@dataclass
class Transcript:
    """The text of one sequence, and the answers in it."""

    text: str = ""
    answers: list[Span] = field(default_factory=list)
    # Whether the template has left out the reasoning of one of these answers.
    lacks_reasoning: bool = False


class _Exchange(NamedTuple):
    prompt: str
    # This is all that the template adds for the answer, such as a line break after its end.
    answer: str
    # Whether `prompt` is the one that inference gives, and not a part of the rendered turns.
    is_exact: bool = True


def transcripts_of(conversation: Conversation, template: ChatTemplate) -> Iterator[Transcript]:
    """Yield the conversation's transcripts, or raise `BadRecord`."""
    messages = conversation.messages
    current = Transcript()
    for index in conversation.answers:
        prompt, answer, is_exact = _exchange(conversation, index, template)
        message = messages[index]
        _check_shows_calls(message, answer)
        if current.answers and not prompt.startswith(current.text[: current.answers[-1].stop]):
            yield current
            current = Transcript()
        ended = template.ended(answer, _precedes_tool_result(messages, index))
        current.text = prompt + max(answer, ended, key=len)
        current.answers.append(Span(len(prompt), len(prompt) + len(ended), is_exact))
        current.lacks_reasoning |= _reasoning(message) not in answer
    yield current


def _exchange(conversation: Conversation, index: int, template: ChatTemplate) -> _Exchange:
    """Return the prompt for the message `index`, and the text that follows that prompt."""
    earlier = conversation.messages[:index]
    variables = conversation.variables
    whole = template.render(conversation.messages[: index + 1], variables)
    # A greeting that opens a conversation has no prompt, since few templates render an empty one.
    prompt = template.render(earlier, variables, as_prompt=True) if earlier else None
    if prompt is not None and whole.startswith(prompt):
        return _Exchange(prompt, whole[len(prompt) :])

    with_probe = template.render([*earlier, PROBE_ANSWER], variables)
    before_probe, shows_probe, _ = with_probe.rpartition(PROBE)
    if not shows_probe:
        raise BadRecord(f"the chat template leaves out turn {index + 1}", OTHER_TEMPLATE_REMEDY)
    # This is where the answer's own text begins, at the latest.
    text_start = _shared_length(whole, before_probe)
    if prompt is None:
        return _Exchange(whole[:text_start], whole[text_start:], is_exact=False)

    # The cue is what the prompt has after the last message's text.
    probed = [*earlier[:-1], {**earlier[-1], "content": PROBE}]
    _, has_probe, cue = template.render(probed, variables, as_prompt=True).rpartition(PROBE)
    cue_start = whole.rfind(cue, 0, text_start) if has_probe and cue else -1
    shared = _shared_length(prompt, whole)
    if has_probe and shared > len(prompt) - len(cue):
        # The prompt opens the answer with something that this one lacks, such as <think>.
        start = _start_of_marker(template, whole, min(shared, text_start))
        reasoning = _reasoning(conversation.messages[index])
        shows_reasoning = bool(reasoning) and reasoning in whole[start:]
        if EMPTY_REASONING.fullmatch(prompt, start) and not shows_reasoning:
            # Gemma 4's prompt closes the tag again, so a plain answer can follow it as it is.
            return _Exchange(prompt, whole[start:])
        return _Exchange(whole[:start], whole[start:], is_exact=False)
    if cue_start >= 0:
        # Text has moved. Mistral writes the system's message only if the user's turn is the last.
        return _Exchange(prompt, whole[cue_start + len(cue) :])
    raise BadRecord(
        f"turn {index + 1} does not follow the prompt that the chat template gives for it",
        OTHER_TEMPLATE_REMEDY,
    )


def _shared_length(one: str, other: str) -> int:
    """Return the length of the start that two texts have in common."""
    return len(commonprefix([one, other]))  # noqa: RUF071 (these are no paths)


def _start_of_marker(template: ChatTemplate, text: str, position: int) -> int:
    """Return `position`, or the start of the marker that it lies within."""
    for marker in template.marker_pattern.finditer(text):
        if marker.start() < position < marker.end():
            return marker.start()
    return position


def _precedes_tool_result(messages: list[Message], index: int) -> bool:
    """Return whether a tool's result follows the message `index`. A last call awaits one."""
    if index + 1 < len(messages):
        return messages[index + 1]["role"] == "tool"
    return "tool_calls" in messages[index]


def _reasoning(message: Message) -> str:
    """Return a message's reasoning, which has a field of its own or opens the content."""
    thought, has_end_tag, _ = message["content"].partition("</think>")
    in_content = thought.rpartition("<think>")[-1] if has_end_tag else ""
    return message.get(REASONING_FIELDS[0], in_content).strip()


def _check_shows_calls(message: Message, answer: str) -> None:
    """Refuse a template that drops a tool call, since the model would learn to say nothing."""
    for call in message.get("tool_calls", ()):
        name = call["function"]["name"]
        if name not in answer:
            problem = f"the chat template leaves out the call of {name!r:.60}"
            raise BadRecord(problem, "give a --chat-template that renders tool calls")
