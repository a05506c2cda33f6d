"""Writing a file so that a crash or a full disk leaves the old one or the new one, never a part."""

import errno
import os
import shutil
from pathlib import Path

# What a disk can suffer from through no fault of the rules. None of them keeps Inline from protecting.
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


def write_atomically(path: Path, content: bytes, *, draft_name: str = "") -> None:
    """A new file is its owner's alone, and a replaced one keeps its owner and mode. Raises OSError.

    A crash can leave the draft behind, until the next write of the same file. Where each file is
    written only once, give them all one `draft_name`, so that drafts cannot pile up.
    """
    draft = path.with_name(draft_name or f".{path.name}.new")
    draft.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
            if os.geteuid() == 0:
                os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
