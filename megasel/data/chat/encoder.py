"""Tokenizing conversations, and labelling the tokens of their answers."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from megasel.data.chat.layouts import Conversation
from megasel.data.chat.template import ChatTemplate
from megasel.data.chat.turns import Span, Transcript, transcripts_of
from megasel.data.files.textfiles import BadRecord, Place
from megasel.data.indexed import CHAT_DTYPE
from megasel.data.preprocess import Encoded, TextBatch
from megasel.data.tokenizers.huggingface import import_hf_package

# This is put inside a marker that a message spells out, so that the tokenizer does not take it for
# the token. The tokenizer then removes it again. No template changes digits.
ESCAPE = "862047193550718264930417"
# Many tokenizers put a space before a text, so text that continues another is tokenized after one
# of these. They seldom share a token with what follows.
LEAD_INS = ("0", "\n")


class RefusedRow(NamedTuple):
    """A row that the template cannot render."""

    place: Place
    error: BadRecord


class EncodedConversations(NamedTuple):
    """One batch of conversations. A refused row is a document without sequences."""

    encoded: Encoded
    refused: list[RefusedRow]
    # The template has left out some reasoning of this many conversations.
    without_reasoning: int


class _Tokens(NamedTuple):
    """A tokenized text. The library's encoding would copy these lists at each access."""

    text: str
    ids: list[int]
    # These are the start and the stop of each token's characters.
    offsets: list[tuple[int, int]]


@dataclass(frozen=True)
class ChatEncoder:
    """Turns conversations into tokens, of which a labelled one is stored as `~token`."""

    template: ChatTemplate

    def encode(self, batch: TextBatch, threads: int) -> EncodedConversations:
        """Encode pieces from a `ConversationReader`. The library sizes its own thread pool."""
        documents: list[list[Transcript]] = []
        refused = []
        without_reasoning = 0
        for (piece,) in batch:
            assert piece.place is not None
            try:
                own = list(transcripts_of(self._conversation(piece.text), self.template))
            except BadRecord as error:
                refused.append(RefusedRow(piece.place, error))
                own = []
            documents.append(own)
            without_reasoning += any(transcript.lacks_reasoning for transcript in own)

        texts = [transcript.text for document in documents for transcript in document]
        encodings = iter(self._tokenize(texts))
        sequences: list[np.ndarray] = []
        document_ends = []
        for document in documents:
            for transcript in document:
                sequences += self._sequences(transcript, next(encodings))
            document_ends.append(len(sequences))
        tokens = np.concatenate([np.zeros(0, CHAT_DTYPE), *sequences])
        encoded = Encoded(tokens, list(map(len, sequences)), document_ends)
        return EncodedConversations(encoded, refused, without_reasoning)

    def prompt_tokens(self, message: str) -> list[int]:
        """Return the prompt for an answer to one message of the user, as training would have it."""
        messages = self._escaped([{"role": "user", "content": message}])
        return self._tokenize_one(self.template.render(messages, {}, as_prompt=True)).ids

    def _conversation(self, text: str) -> Conversation:
        fields = json.loads(text)
        # JSON escapes a few characters, so it does not show a marker that has one of those.
        if self._has_marker_that_json_escapes or self.template.marker_pattern.search(text):
            fields = self._escaped(fields)
        return Conversation(*fields)

    @cached_property
    def _has_marker_that_json_escapes(self) -> bool:
        return "\\" in json.dumps(list(self.template.markers), ensure_ascii=False)

    def _escaped(self, value: Any) -> Any:
        """Return a value of JSON with `ESCAPE` inside each marker in its strings."""
        if isinstance(value, str):
            # One marker may hold another, so one round may not do.
            while self.template.marker_pattern.search(value):
                value = self.template.marker_pattern.sub(lambda found: _broken(found[0]), value)
            return value
        if isinstance(value, dict):
            return {self._escaped(name): self._escaped(item) for name, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _tokenize(self, texts: Sequence[str]) -> list[Any]:
        """Return the library's encoding of each text. It adds no start token to the template's."""
        plain = [text for text in texts if ESCAPE not in text]
        encodings = iter(self._plain_tokenizer.encode_batch(plain, add_special_tokens=False))
        return [self._tokenize_one(text) if ESCAPE in text else next(encodings) for text in texts]

    def _tokenize_one(self, text: str) -> Any:
        tokenizer = self._unescaping_tokenizer if ESCAPE in text else self._plain_tokenizer
        return tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _plain_tokenizer(self) -> Any:
        return self.template.tokenizer.for_rendered_text()

    @cached_property
    def _unescaping_tokenizer(self) -> Any:
        """Return a tokenizer that first finds the markers, and then removes each `ESCAPE`."""
        tokenizer = self.template.tokenizer.for_rendered_text()
        # A marker that is looked for in the normalized text would be found after the removal.
        added = tokenizer.get_added_tokens_decoder()
        markers = [added[token_id] for token_id in self.template.markers.values()]
        normalized = [marker for marker in markers if marker.normalized]
        library = import_hf_package("tokenizers")
        tokenizer.add_tokens([library.AddedToken(**_unnormalized(each)) for each in normalized])
        steps = [library.normalizers.Replace(ESCAPE, "")]
        if tokenizer.normalizer is not None:
            steps.append(tokenizer.normalizer)
        tokenizer.normalizer = library.normalizers.Sequence(steps)
        return tokenizer

    def _sequences(self, transcript: Transcript, encoding: Any) -> Iterator[np.ndarray]:
        """Yield a transcript's labelled tokens, which are usually one sequence.

        An answer may change the last tokens of its prompt, as when two line breaks become one
        token. Inference has the prompt's own tokens, but in later prompts the changed ones. So
        such an answer is tokenized apart from its prompt, and ends its sequence.
        """
        whole = _Tokens(transcript.text, encoding.ids, encoding.offsets)
        labels: list[slice] = []
        for answer in transcript.answers:
            own = self._tokens_of(answer, whole)
            prompt = self._changed_prompt(answer, own.start, whole)
            apart = prompt and self._continuation(whole.text[answer.start : answer.stop])
            if prompt and apart:
                yield _labelled(prompt + apart, [*labels, slice(len(prompt), None)])
                labels = []
            else:
                labels.append(own)
        if labels:
            yield _labelled(whole.ids, labels)

    def _tokens_of(self, answer: Span, whole: _Tokens) -> slice:
        """Return the positions of the tokens that hold an answer's characters."""
        first = bisect_right(whole.offsets, answer.start, key=itemgetter(1))
        stop = bisect_left(whole.offsets, answer.stop, key=itemgetter(0))
        # A marker of the prompt may have swallowed the space with which the answer starts.
        starts_in_prompt = first < stop and whole.offsets[first][0] < answer.start
        if starts_in_prompt and whole.ids[first] in self.template.tokenizer.added_ids:
            first += 1
        # A sequence's first token is predicted from nothing, so it takes no loss.
        return slice(max(1, first), stop)

    def _changed_prompt(self, answer: Span, first: int, whole: _Tokens) -> list[int] | None:
        """Return the tokens of an answer's prompt, unless they are those before `first`."""
        if not answer.follows_prompt:
            return None
        # Nothing before an added token can change, so it usually suffices to look from there on.
        added_ids = self.template.tokenizer.added_ids
        added = next((at for at in reversed(range(first)) if whole.ids[at] in added_ids), 0)
        prompt_end = whole.text[whole.offsets[added][0] : answer.start]
        if self._tokenize_one(prompt_end).ids == whole.ids[added:first]:
            return None
        prompt = self._tokenize_one(whole.text[: answer.start]).ids
        return None if prompt == whole.ids[:first] else prompt

    def _continuation(self, text: str) -> list[int] | None:
        """Return the tokens of text that follows other text, or None if no lead-in stays apart."""
        for lead_in in LEAD_INS:
            leading = self._tokenize_one(lead_in).ids
            ids = self._tokenize_one(lead_in + text).ids
            if ids[: len(leading)] == leading:
                return ids[len(leading) :]
        return None


def _labelled(ids: list[int], labels: list[slice]) -> np.ndarray:
    tokens = np.array(ids, CHAT_DTYPE)
    for label in labels:
        tokens[label] = ~tokens[label]
    return tokens


def _unnormalized(token: Any) -> dict[str, Any]:
    """Return the arguments for an `AddedToken` like `token` that is found in the raw text."""
    kept = ("content", "single_word", "lstrip", "rstrip", "special")
    return {name: getattr(token, name) for name in kept} | {"normalized": False}


def _broken(marker: str) -> str:
    middle = len(marker) // 2
    return marker[:middle] + ESCAPE + marker[middle:]
