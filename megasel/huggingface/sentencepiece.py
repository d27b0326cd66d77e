"""A SentencePiece model as a tokenizer.json."""

import base64
import json
from collections.abc import Callable, Iterator
from typing import Any

# protobuf makes these classes at run time.
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from megasel.data.tokenizers.huggingface import MAIN_FILE, SETTINGS_FILE, HuggingFaceTokenizer
from megasel.data.tokenizers.sentencepiece import SentencePieceTokenizer
from megasel.errors import UserError

Json = dict[str, Any]
Kind = ModelProto.SentencePiece
TEXT_KINDS = (Kind.NORMAL, Kind.USER_DEFINED)
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# A unigram model in `tokenizers` can match any piece by its name, <s> and <0x41> too.
NEVER_MATCHED_SCORE = -1e4
PROBES = (
    "The quick brown fox, it's said, jumped 12,345 times.",
    "  def f(x):\n\treturn  x \r\n\n",
    "naïve Ω 日本語 🙂 <s> </s> <unk> <0x41>",
)


def convert_sentencepiece(
    source: SentencePieceTokenizer, warn: Callable[[str], None]
) -> HuggingFaceTokenizer:
    """The same tokenizer for the `tokenizers` library. It keeps the original's file too."""
    proto = ModelProto.FromString(source.files[source.MODEL_FILE])
    spec, pieces = proto.trainer_spec, proto.pieces
    if spec.model_type not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM):
        raise _refusal(f"is of type {TrainerSpec.ModelType.Name(spec.model_type).lower()}")
    if spec.treat_whitespace_as_suffix:
        raise _refusal("has treat_whitespace_as_suffix")
    is_bpe = spec.model_type == TrainerSpec.BPE
    if is_bpe and any(p.type == Kind.UNUSED for p in pieces):
        raise _refusal("has unused pieces")
    unknown = next(i for i, piece in enumerate(pieces) if piece.type == Kind.UNKNOWN)
    symbols = [piece.piece for piece in pieces if piece.type == Kind.USER_DEFINED]
    build = _bpe if is_bpe else _unigram
    document = {
        "version": "1.0",
        "added_tokens": [
            _special_token(i, piece.piece)
            for i, piece in enumerate(pieces)
            if piece.type in (Kind.CONTROL, Kind.UNKNOWN)
        ],
        "normalizer": _normalizer(proto.normalizer_spec),
        "pre_tokenizer": _isolating(symbols, proto) if symbols else None,
        "post_processor": None,
        "decoder": _decoder(proto.normalizer_spec),
        "model": build(proto, unknown) | {"byte_fallback": spec.byte_fallback},
    }
    # To SentencePiece, "</s>" in a text is four characters and not the end token.
    settings = {"unk_token": pieces[unknown].piece, "split_special_tokens": True}
    controls = {piece.piece for piece in pieces if piece.type == Kind.CONTROL}
    roles = {"bos_token": spec.bos_piece, "eos_token": spec.eos_piece, "pad_token": spec.pad_piece}
    settings |= {role: name for role, name in roles.items() if name in controls}
    files = {
        MAIN_FILE: json.dumps(document, ensure_ascii=False).encode(),
        SETTINGS_FILE: json.dumps(settings).encode(),
    }
    converted = HuggingFaceTokenizer(source.files | files, "the converted SentencePiece model")
    for text in (*PROBES, " a".join(symbols)):
        ours, theirs = source.encode(text), converted.encode(text)
        if ours != theirs and (is_bpe or sorted(ours) != sorted(theirs)):
            raise _refusal(f"has its own way of encoding {text[:60]!r}")
    if not is_bpe:
        # Such splits have equal scores, and the two libraries round their sums differently.
        warn(
            "the tokenizer is a unigram model: transformers may order the pieces of a repetition "
            "such as ***** differently"
        )
    return converted


def _bpe(proto: Any, unknown: int) -> Json:
    """SentencePiece has no list of merges: it joins the pair that makes the best-scored piece."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == Kind.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Of equal scores, as Llama 2 gives to runs of spaces, it takes the leftmost pair. That is
    # the one whose left part has already grown.
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
    return {
        "type": "BPE",
        "vocab": {piece.piece: i for i, piece in enumerate(proto.pieces)},
        "merges": merges,
        "unk_token": proto.pieces[unknown].piece,
        "fuse_unk": True,
        # No merge leads to a user-defined symbol, so it has to be looked up whole.
        "ignore_merges": any(piece.type == Kind.USER_DEFINED for piece in proto.pieces),
    }


def _unigram(proto: Any, unknown: int) -> Json:
    vocab = [
        (p.piece, p.score if p.type in TEXT_KINDS else NEVER_MATCHED_SCORE) for p in proto.pieces
    ]
    return {"type": "Unigram", "vocab": vocab, "unk_id": unknown}


def _special_token(token: int, name: str) -> Json:
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": name, "special": True, **switches}


def _isolating(symbols: list[str], proto: Any) -> Json:
    """As added tokens, the symbols would give the text after them a dummy prefix of its own."""
    patterns = ["|".join(map(_escaped, sorted(symbols, key=len, reverse=True)))]
    if proto.trainer_spec.model_type == TrainerSpec.BPE:
        # A stretch between symbols is looked up whole too, and must not be found if it spells
        # <s> or <0x41>. Cutting it where its first token ends changes nothing else.
        patterns.append("|".join(_first_tokens_of_names(proto)))
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in patterns]
    return {"type": "Sequence", "pretokenizers": steps}


def _first_tokens_of_names(proto: Any) -> Iterator[str]:
    unprefixed = ModelProto.FromString(proto.SerializeToString())
    unprefixed.normalizer_spec.add_dummy_prefix = False
    tokenizer = SentencePieceTokenizer(unprefixed.SerializeToString())
    for name in (p.piece for p in proto.pieces if p.type not in TEXT_KINDS):
        first = [proto.pieces[token] for token in tokenizer.encode(name)[:1]]
        cut = len(first[0].piece) if first and first[0].type in TEXT_KINDS else 1
        yield rf"\A{_escaped(name[:cut])}(?={_escaped(name[cut:])}\z)"


def _escaped(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _normalizer(spec: Any) -> Json:
    steps = []
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if spec.remove_extra_whitespaces:
        steps += [_replace(r"\A +| +\z", "", "Regex"), _replace(" {2,}", " ", "Regex")]
    if spec.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": " "})
    if spec.escape_whitespaces:
        steps.append(_replace(" ", SPACE))
    return {"type": "Sequence", "normalizers": steps}


def _decoder(spec: Any) -> Json:
    steps = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if spec.add_dummy_prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _replace(pattern: str, content: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _refusal(reason: str) -> UserError:
    return UserError(
        f"the SentencePiece model {reason}, which megasel cannot express as a {MAIN_FILE}; give "
        f"one with --tokenizer-model, or export with --no-tokenizer"
    )
