"""Writes files so that a failure destroys nothing."""

import errno
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Replaces each file whole or not at all, and none until all the new ones are on the disk.

    A link is followed, and a file keeps its permissions.
    """
    drafts: dict[Path, tuple[Path, Path]] = {}
    try:
        for path, content in contents.items():
            target = Path(os.path.realpath(path))
            if target.exists() and not target.is_file():  # a rename would remove a device or a pipe
                raise OSError(errno.EINVAL, "It is not a regular file")
            draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
            drafts[path] = draft, target
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # some file systems report a full disk only now
        for path in contents:
            os.replace(*drafts[path])
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # name the user's path, and not the draft's
    finally:
        for draft, _ in drafts.values():
            with suppress(OSError):  # it has been renamed, or could not be made
                draft.unlink()
