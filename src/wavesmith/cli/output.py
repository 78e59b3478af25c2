"""Results to standard output, or whole to a file."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from wavesmith.errors import Error


def write(content: str | bytes, path: Path | None) -> None:
    """A file is replaced in one step, so it is never left half written."""
    data = content.encode() if isinstance(content, str) else content
    if path is None or str(path) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
        return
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


def as_json(value: object) -> str:
    """Strict JSON: NaN and the infinities become the texts "nan", "inf" and "-inf"."""
    return json.dumps(_finite(value), indent=2, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
