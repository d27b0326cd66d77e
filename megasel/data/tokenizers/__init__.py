"""Tokenizers: SentencePiece, Hugging Face (which also reads GPT-2's files), and bare ids."""

from megasel.data.tokenizers.base import Tokenizer
from megasel.data.tokenizers.loading import load_saved_tokenizer, load_tokenizer

__all__ = ["Tokenizer", "load_saved_tokenizer", "load_tokenizer"]
