"""Where processes meet the one that hosts their engine. Whichever gets the lock starts it."""

import fcntl
import hashlib
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from moorage.catalog.problems.packages import FOLDER_NOT_PRIVATE

# A socket's whole path may have about 107 bytes.
_LONGEST_PARENT = 50


def socket_folder(identity: bytes) -> Path:
    parent = tempfile.gettempdir()
    return Path(
        parent if len(os.fsencode(parent)) < _LONGEST_PARENT else "/tmp",
        f"moorage-{os.getuid()}-{hashlib.sha256(identity).hexdigest()[:16]}",
    )


def require_private(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o77:
        raise FOLDER_NOT_PRIVATE.error(folder=folder)


def start_if_vacant(
    folder: Path,
    module_and_arguments: Sequence[object],
    stdout: IO[bytes] | int,
    environment: Mapping[str, str],
) -> "subprocess.Popen[bytes] | None":
    """The new process inherits the lock, which is therefore free exactly when it has ended."""
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        # MLflow puts the package's code on the path of its own process only.
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", *map(str, module_and_arguments)],
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            pass_fds=[lock.fileno()],
            # Interrupting a notebook's cell must not end it.
            start_new_session=True,
        )
