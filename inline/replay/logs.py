"""Access logs, which `inline replay` takes in place of captures."""

import io
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from inline.capture.source import Chunks, Source
from inline.errors import BadInputError

ROTATION = re.compile(r"\.(\d{1,3})(\.gz|\.xz|\.bz2)?$")


def join_logs(files: list[Path | Source], warnings: list[str]) -> io.BufferedReader:
    """The logs as one stream. logrotate gives older files higher numbers, so those come first."""
    chunks = _chunks(sorted(files, key=_age, reverse=True), warnings)
    return io.BufferedReader(Chunks(lambda: next(chunks, b"")))


def _age(file: Path | Source) -> int:
    rotated = ROTATION.search((file.path if isinstance(file, Source) else file).name)
    return int(rotated[1]) + 1 if rotated else 0


def _chunks(files: list[Path | Source], warnings: list[str]) -> Iterator[bytes]:
    for file in files:
        with closing(file if isinstance(file, Source) else Source(file)) as source:
            if source.head and not source.is_text():
                raise BadInputError(f"{source.name}: is not text; replay captures and access logs separately")
            last = b"\n"
            while chunk := source.read():
                last = chunk
                yield chunk
            if not last.endswith(b"\n"):
                yield b"\n"
            if source.fault:
                warnings.append(f"{source.name}: {source.fault}. The results cover what came before")
