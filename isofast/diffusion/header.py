"""Identifies a file of weights by its keys, without unpickling it."""

import re
from pathlib import Path

_HEADER_BYTES = 2**23


def search_header(path: Path, pattern: bytes) -> bool:
    """Whether the regular expression `pattern` occurs in the start of the file.

    Pickle, safetensors and GGUF files all store their keys as text before the tensors. This also works on a
    checkpoint that the restricted unpickler rejects, such as one with Lightning's callbacks.
    """
    with path.open("rb") as file:
        return re.search(pattern, file.read(_HEADER_BYTES)) is not None
