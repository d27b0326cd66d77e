import pytest
from tokenizers import ByteLevelBPETokenizer

from megasel.data.files.documents import DocumentReader
from megasel.data.tokenizers.sentencepiece import train_sentencepiece
from tests.data.helpers import sentences, write_book


@pytest.fixture(scope="session")
def sentencepiece_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    reader = DocumentReader([write_book(folder / "book.txt")], ["text"], False)
    train_sentencepiece(reader, 400).save(folder)
    return folder / "tokenizer.model"


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    """One small tokenizer, as vocab.json with merges.txt and as tokenizer.json."""
    folder = tmp_path_factory.mktemp("gpt2")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        sentences(200), 300, special_tokens=["<|endoftext|>", "<|im_end|>"], show_progress=False
    )
    tokenizer.save_model(str(folder))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
