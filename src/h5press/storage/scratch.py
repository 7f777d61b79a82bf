"""Local folders for work whose output is in a bucket."""

import os
import stat
import tempfile
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from h5press.errors import FileError

_copies: dict[Path, tempfile.TemporaryDirectory[str]] = {}


def folder_for(url: str) -> Path:
    """The same in each run, so that the next one finds what a killed one has left."""
    root = Path(tempfile.gettempdir(), f"h5press-{os.getuid()}")
    root.mkdir(0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise FileError(f"Others can write to {root}, so it is not used for work. Remove it, or set TMPDIR.")
    return root / xxh3_64_hexdigest(url.encode(errors="surrogatepass"))


def stand_in_for(folder: Path) -> None:
    """On a worker that cannot see a run's folder. It keeps the copies of two runs."""
    if folder not in _copies and not os.access(folder, os.W_OK):
        for older in list(_copies)[:-1]:
            _copies.pop(older).cleanup()
        _copies[folder] = tempfile.TemporaryDirectory(prefix="h5press-", ignore_cleanup_errors=True)


def here(path: Path) -> Path:
    """Where this machine has a run's folder, or a file in it."""
    if path in _copies:
        return Path(_copies[path].name)
    return Path(_copies[path.parent].name, path.name) if path.parent in _copies else path
