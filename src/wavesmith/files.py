"""Write a file whole, or not at all."""

import os
from pathlib import Path

from wavesmith.errors import Error


def write_whole(content: str | bytes, path: Path) -> None:
    data = content.encode() if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            path.write_bytes(data)
            return
        path = path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}.part")
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as problem:
        raise Error(f"cannot write {path}: {problem.strerror}") from None
