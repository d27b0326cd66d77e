# fmt: off
from megasel.huggingface.pretrained import check_text_has_tokenizer as check_text_has_tokenizer  # noqa: E501, F401, I001, RUF100  # FORWARD
from megasel.huggingface.pretrained import with_pretrained_shape as with_pretrained_shape  # noqa: E501, F401, I001, RUF100  # FORWARD
