# fmt: off
from megasel.data.tokenizers.sentencepiece import train_sentencepiece as train_sentencepiece  # noqa: E501, F401, I001, RUF100  # FORWARD
