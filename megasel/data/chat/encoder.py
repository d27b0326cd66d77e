"""Tokenizing conversations, and labelling the tokens of their answers."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from megasel.data.chat.layouts import Conversation
from megasel.data.chat.template import ChatTemplate
from megasel.data.chat.turns import Transcript, transcripts_of
from megasel.data.files.textfiles import BadRecord, Place
from megasel.data.indexed import CHAT_DTYPE
from megasel.data.preprocess import Encoded, TextBatch
from megasel.data.tokenizers.huggingface import MAIN_FILE, import_hf_package

# This is put inside a marker that a message spells out, so that the tokenizer does not take it for
# the token. The tokenizer then removes it again. No template changes digits.
ESCAPE = "862047193550718264930417"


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


@dataclass(frozen=True)
class ChatEncoder:
    """Turns conversations into tokens, of which a labelled one is stored as `~token`."""

    template: ChatTemplate

    def encode(self, batch: TextBatch, threads: int) -> EncodedConversations:
        """Encode pieces from a `ConversationReader`. The library sizes its own thread pool."""
        transcripts: list[Transcript] = []
        document_ends = []
        refused = []
        without_reasoning = 0
        for (piece,) in batch:
            assert piece.place is not None
            try:
                own = list(transcripts_of(self._conversation(piece.text), self.template))
            except BadRecord as error:
                refused.append(RefusedRow(piece.place, error))
                own = []
            transcripts += own
            document_ends.append(len(transcripts))
            without_reasoning += any(transcript.lacks_reasoning for transcript in own)

        encodings = self._tokenize([transcript.text for transcript in transcripts])
        sequences = list(map(self._labelled, transcripts, encodings))
        tokens = np.concatenate([np.zeros(0, CHAT_DTYPE), *sequences])
        encoded = Encoded(tokens, list(map(len, sequences)), document_ends)
        return EncodedConversations(encoded, refused, without_reasoning)

    def prompt_tokens(self, message: str) -> list[int]:
        """Return the prompt for an answer to one message of the user, as training would have it."""
        messages = self._escaped([{"role": "user", "content": message}])
        (encoding,) = self._tokenize([self.template.render(messages, {}, as_prompt=True)])
        return encoding.ids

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
        return [
            self._unescaping_tokenizer.encode(text, add_special_tokens=False)
            if ESCAPE in text
            else next(encodings)
            for text in texts
        ]

    @cached_property
    def _plain_tokenizer(self) -> Any:
        return self.template.tokenizer.for_rendered_text()

    @cached_property
    def _unescaping_tokenizer(self) -> Any:
        """Return a tokenizer that first finds the markers, and then removes each `ESCAPE`."""
        document = json.loads(self.template.tokenizer.files[MAIN_FILE])
        for token in document["added_tokens"]:
            if token["content"] in self.template.markers:
                token["normalized"] = False
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
        if document.get("normalizer"):
            steps.append(document["normalizer"])
        document["normalizer"] = {"type": "Sequence", "normalizers": steps}
        document |= dict.fromkeys(("post_processor", "truncation", "padding"))
        return import_hf_package("tokenizers").Tokenizer.from_str(json.dumps(document))

    def _labelled(self, transcript: Transcript, encoding: Any) -> np.ndarray:
        tokens = np.array(encoding.ids, CHAT_DTYPE)
        offsets = encoding.offsets
        for answer in transcript.answers:
            first = bisect_right(offsets, answer.start, key=itemgetter(1))
            stop = bisect_left(offsets, answer.stop, key=itemgetter(0))
            # A marker of the prompt may have swallowed the space with which the answer starts.
            starts_in_prompt = first < stop and offsets[first][0] < answer.start
            if starts_in_prompt and int(tokens[first]) in self.template.tokenizer.added_ids:
                first += 1
            # A sequence's first token is predicted from nothing, so it takes no loss.
            labelled = tokens[max(1, first) : stop]
            np.invert(labelled, out=labelled)
        return tokens


def _broken(marker: str) -> str:
    middle = len(marker) // 2
    return marker[:middle] + ESCAPE + marker[middle:]
