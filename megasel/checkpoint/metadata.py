"""Reading Distributed Checkpoint's `.metadata`, a pickle, without running what it says.

The names below include private ones of torch's, and only this file knows them.
"""

import pickle
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import Metadata

from megasel.checkpoint.manifest import DamageError

METADATA = ".metadata"
# Records of plain values, and the look-up of a tensor layout by its name.
ALLOWED = {
    "torch": {"Size", "float32", "float64"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return super().find_class(module, name)


def read_metadata(folder: Path) -> Metadata:
    path = folder / METADATA
    try:
        with path.open("rb") as file:
            metadata = _RestrictedUnpickler(file).load()
    except Exception as error:  # A bad pickle can raise nearly anything.
        raise DamageError(f"{path} cannot be used ({error})") from None
    if not isinstance(metadata, Metadata):
        raise DamageError(f"{path} is not Distributed Checkpoint's metadata")
    return metadata
