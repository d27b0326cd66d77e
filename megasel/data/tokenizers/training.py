"""Training a SentencePiece model that gives any text back unchanged."""

import io
import re
from collections import Counter

from sentencepiece import SentencePieceTrainer

from megasel.data.documents import DocumentReader, cut_at_spaces
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import UserError

TRAINING_VERSION = 1
# The 256 bytes, and <unk>, <s> and </s>.
RESERVED_PIECES = 259
MIN_VOCAB_SIZE, MAX_VOCAB_SIZE = 264, 1 << 20
MIN_SAMPLE_CHARS, SAMPLE_CHARS_PER_PIECE = 1 << 21, 1000
SENTENCE_CHARS = 2048


def train_sentencepiece(reader: DocumentReader, vocab_size: int) -> SentencePieceTokenizer:
    """A BPE model of `vocab_size` pieces; of fewer, if the text is too short to fill them."""
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(
            f"cannot train a tokenizer with --vocab-size {vocab_size}; give between "
            f"{MIN_VOCAB_SIZE} (every byte needs a piece) and {MAX_VOCAB_SIZE}"
        )
    sample = _sample(reader, max(MIN_SAMPLE_CHARS, SAMPLE_CHARS_PER_PIECE * vocab_size))
    if not sample:
        raise reader.nothing_to_read()
    # The trainer fails if the alphabet alone overfills the vocabulary, or if nothing is left
    # after its own filtering. Characters that are left out are encoded as bytes.
    sentences = _keep_common_characters(sample, (vocab_size - RESERVED_PIECES) // 2)
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*sentences, " a"]),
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
        max_sentence_length=4 * SENTENCE_CHARS,
        num_threads=1,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def _sample(reader: DocumentReader, max_chars: int) -> list[str]:
    """Evenly spaced passages from the whole input, in one pass and bounded memory."""
    passages = (
        passage
        for pieces in reader.passages()
        for piece in pieces
        if piece.text
        for passage in cut_at_spaces(piece.text, SENTENCE_CHARS)
    )
    kept: list[str] = []
    size, stride = 0, 1
    for number, passage in enumerate(passages):
        if number % stride == 0:
            kept.append(passage)
            size += len(passage)
            if size > max_chars:
                kept, stride = kept[::2], 2 * stride
                size = sum(map(len, kept))
    return kept


def _keep_common_characters(passages: list[str], alphabet_size: int) -> list[str]:
    counts = Counter("".join(passages))
    rare = "".join(character for character, _ in counts.most_common()[alphabet_size:])
    if not rare:
        return passages
    pattern = re.compile(f"[{re.escape(rare)}]+")
    return [piece for passage in passages for piece in pattern.split(passage) if piece]
