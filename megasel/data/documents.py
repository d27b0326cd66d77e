# fmt: off
from megasel.data.files.documents import DocumentReader as DocumentReader  # noqa: E501, F401, I001, RUF100  # FORWARD
