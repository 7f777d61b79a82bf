"""The errors that h5press raises on purpose. The command prints them without a traceback."""

import errno
import json
import re
import shlex
from urllib.parse import unquote, urlparse


class H5pressError(Exception):
    """Base of every error whose message says what went wrong and what to do."""


class RecipeError(H5pressError, ValueError):
    """An option or argument cannot be used."""


class UsageError(H5pressError):
    """The command line, or a recipe that it names, is wrong."""


class DataError(H5pressError, ValueError):
    """The data cannot be packed or read as asked."""


class CheckError(DataError):
    """A version has failed a check, and was not published."""


class FileError(H5pressError, OSError):
    """A file is damaged, has changed under its reader, or cannot be read or written."""


class NewerFormatError(FileError):
    """A later release wrote it. That is no damage, and must not be repaired."""


class LostRaceError(FileError):
    """Another writer has published meanwhile."""


class OutputExistsError(H5pressError, FileExistsError, ValueError):
    """The output is there already, and may not be replaced."""


class WorkerLostError(H5pressError, RuntimeError):
    """Worker processes keep dying."""


class CancelledError(H5pressError):
    """The run was cancelled from outside."""

    def __init__(self, message: str = "The run was cancelled.") -> None:
        super().__init__(message)


_PASSING = {
    errno.EIO,
    errno.ESTALE,
    errno.EAGAIN,
    errno.EBUSY,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENOTCONN,
}
_EXHAUSTED = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM}
# PyTorch tells of a device's fault only in a RuntimeError's text, which may as well quote a file called cuda.jpg.
_DEVICE_FAULT = re.compile(
    r"\b(CUDA|HIP|NCCL|cuDNN|cuFFT|XPU|MPS backend) (error|out of memory|driver|runtime|unknown|enabled|GPUs|in forked)"
    r"|\bCU(BLAS|DNN|SOLVER|SPARSE)_STATUS_|\bNVIDIA driver|\bcuda:[0-9]|can't allocate memory|^(?i:out of memory)\.?$"
)


def is_passing(error: BaseException) -> bool:
    """Whether trying again, with nothing changed, may work."""
    if isinstance(error, WorkerLostError | ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING


def is_machine_fault(error: BaseException) -> bool:
    """Whether the machine is to blame. Such an error never makes the row that met it a bad row."""
    if is_passing(error) or isinstance(error, MemoryError | ImportError):
        return True
    if isinstance(error, OSError):
        return error.errno in _EXHAUSTED
    if type(error).__name__ in ("OutOfMemoryError", "AcceleratorError"):
        return True
    return isinstance(error, RuntimeError | AssertionError) and bool(_DEVICE_FAULT.search(str(error)))


def missing_extra(feature: str, extra: str) -> RecipeError:
    """h5press is not on PyPI, so the line names the place that it was installed from."""
    from importlib.metadata import distributions

    records = (found.read_text("direct_url.json") for found in distributions(name="h5press"))
    origin, wanted = json.loads(next(filter(None, records), "{}")), [f".[{extra}]"]
    if version := origin.get("vcs_info"):
        wanted = [f"h5press[{extra}] @ {version['vcs']}+{origin['url']}@{version['commit_id']}"]
    elif origin.get("dir_info", {}).get("editable"):
        wanted = ["-e", f"{unquote(urlparse(origin['url']).path)}[{extra}]"]
    elif origin:
        wanted = [f"h5press[{extra}] @ {origin['url']}"]
    return RecipeError(f"{feature} needs the '{extra}' extra. Run: pip install {shlex.join(wanted)}")


def is_bucket_url(path: str) -> bool:
    return path.startswith(("s3://", "gs://", "az://"))


def is_url(path: object) -> bool:
    return str(path).startswith(("s3://", "gs://", "az://", "https://", "http://"))


def refuse_secret_in(url: str) -> None:
    """No bucket has a colon in its name. The message leaves the URL out."""
    if re.match(r"(s3|gs|az)://[^/]*:|\w+://([^/]*:[^/]*@|.*[?&](sig|X-Amz-Signature|X-Goog-Signature)=)", url):
        raise RecipeError("a URL with a password would show it in logs. Put credentials in the cloud's usual settings")


def refuse_url(path: object) -> None:
    """As a path, it would be a local folder with a colon in its name. `Path` leaves one of the slashes."""
    if found := re.match(r"([A-Za-z][A-Za-z0-9+.:-]+):/", str(path)):
        raise RecipeError(
            f"A path that starts with {found[1]}:/ cannot be used here. A source, an output or a pack may be a URL: "
            "as text, starting with s3://, gs:// or az://, or for reading a pack https://. For anything else, mount "
            "the bucket or copy the files."
        )
