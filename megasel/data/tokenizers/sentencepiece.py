"""SentencePiece models, and training one that gives any text back unchanged.

SentencePiece calls the entries of its vocabulary "pieces".
"""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from megasel.data.files.documents import DocumentReader, cut_at_spaces
from megasel.data.tokenizers.base import Tokenizer, read_tokenizer_file
from megasel.errors import UserError

# This is the cache's version of trained models.
TRAINING_VERSION = 1
# A trained model always has a piece for each of the 256 bytes, and <unk>, <s> and </s>.
RESERVED_PIECES = 259
MIN_VOCAB_SIZE = 264
MAX_VOCAB_SIZE = 1 << 20
# Training reads a sample of the text, which grows with the vocabulary.
MIN_SAMPLE_CHARS = 1 << 21
SAMPLE_CHARS_PER_PIECE = 1000
# The sample is made of "sentences" of at most this length.
SENTENCE_CHARS = 2048


class SentencePieceTokenizer(Tokenizer):
    """The tokenizer of a serialized SentencePiece model."""

    kind = "sentencepiece"
    name = "SentencePiece"
    MODEL_FILE = "tokenizer.model"

    def __init__(self, model: bytes) -> None:
        self._processor = SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self.vocab_size = self._processor.vocab_size()
        self.files = {self.MODEL_FILE: model}
        special_ids = self._special_ids()
        self.eod = special_ids.get("eos")
        # Each role has a piece of its own, so the pad token is never ambiguous.
        self.pad = special_ids.get("pad")

    @classmethod
    def from_file(cls, path: Path) -> Self:
        remedy = "for a Hugging Face tokenizer, give --tokenizer-type HuggingFaceTokenizer"
        model = read_tokenizer_file(path, f"check the path; {remedy}")
        try:
            return cls(model)
        except (RuntimeError, ValueError, OSError):
            raise UserError(
                f"{path} is not a whole SentencePiece model; copy it again, or, {remedy}"
            ) from None

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        return self._processor.encode(list(texts), num_threads=threads)

    def decode(self, tokens: Iterable[int]) -> str:
        # A language model may have more embeddings than its tokenizer has pieces.
        known = [int(token) for token in tokens if token < self.vocab_size]
        return self._processor.decode(known) if known else ""

    def vocabulary(self) -> dict[str, int]:
        return {self._processor.id_to_piece(token): token for token in range(self.vocab_size)}

    def scores(self) -> dict[str, float]:
        """Return the score of each piece that a text can spell out.

        That leaves out special pieces. The text "</s>" is four characters, and no end token.
        """
        model = self._processor
        special_kinds = (model.is_control, model.is_unknown, model.is_byte, model.is_unused)
        return {
            piece: model.get_score(token)
            for piece, token in self.vocabulary().items()
            if not any(is_kind(token) for is_kind in special_kinds)
        }

    def special_tokens(self) -> dict[str, str]:
        """Return the special pieces, under transformers' names for their roles."""
        return {
            f"{role}_token": self._processor.id_to_piece(token)
            for role, token in self._special_ids().items()
        }

    def _special_ids(self) -> dict[str, int]:
        ids = {
            "unk": self._processor.unk_id(),
            "bos": self._processor.bos_id(),
            "eos": self._processor.eos_id(),
            "pad": self._processor.pad_id(),
        }
        # The library gives -1 for a role that the model lacks.
        return {role: token for role, token in ids.items() if token >= 0}


def train_sentencepiece(reader: DocumentReader, vocab_size: int) -> SentencePieceTokenizer:
    """Train a BPE model of `vocab_size` pieces, or of fewer if the text cannot fill them."""
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(
            f"cannot train a tokenizer with --vocab-size {vocab_size}; give between "
            f"{MIN_VOCAB_SIZE} (every byte needs a piece) and {MAX_VOCAB_SIZE}"
        )
    sample = _sample_sentences(reader, max(MIN_SAMPLE_CHARS, SAMPLE_CHARS_PER_PIECE * vocab_size))
    if not sample:
        raise reader.no_text_error()
    # The trainer fails if the alphabet alone overfills the vocabulary. Characters that are left out
    # here will be encoded as bytes.
    sentences = _without_rare_characters(sample, (vocab_size - RESERVED_PIECES) // 2)
    # It also fails if its own filtering leaves no text, so it gets one sentence that always passes.
    sentences = [*sentences, " a"]
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        max_sentence_length=4 * SENTENCE_CHARS,  # This counts bytes.
        num_threads=1,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def _sample_sentences(reader: DocumentReader, max_chars: int) -> list[str]:
    """Return evenly spaced sentences from the whole input, in one pass and in bounded memory."""
    sample: list[str] = []
    chars = 0
    stride = 1
    for number, sentence in enumerate(_sentences(reader)):
        if number % stride:
            continue
        sample.append(sentence)
        chars += len(sentence)
        if chars > max_chars:
            sample = sample[::2]
            stride *= 2
            chars = sum(map(len, sample))
    return sample


def _sentences(reader: DocumentReader) -> Iterator[str]:
    for pieces in reader.read():
        for piece in pieces:
            if piece.text:
                yield from cut_at_spaces(piece.text, SENTENCE_CHARS)


def _without_rare_characters(sentences: list[str], alphabet_size: int) -> list[str]:
    """Cut the sentences at each character that is not among the `alphabet_size` most common."""
    counts = Counter("".join(sentences))
    rare = "".join(character for character, _ in counts.most_common()[alphabet_size:])
    if not rare:
        return sentences
    rare_run = re.compile(f"[{re.escape(rare)}]+")
    return [part for sentence in sentences for part in rare_run.split(sentence) if part]
