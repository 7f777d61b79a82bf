"""The errors that h5press raises on purpose. The command prints them without a traceback."""

import errno


class H5pressError(Exception):
    """Base of every error whose message says what went wrong and what to do."""


class RecipeError(H5pressError, ValueError):
    """An option or argument cannot be used."""


class DataError(H5pressError, ValueError):
    """The data cannot be packed or read as asked."""


class FileError(H5pressError, OSError):
    """A file is damaged, has changed under its reader, or cannot be read or written."""


class OutputExistsError(H5pressError, FileExistsError, ValueError):
    """The output is there already, and may not be replaced."""


class WorkerLostError(H5pressError, RuntimeError):
    """Worker processes keep dying."""


class CancelledError(H5pressError):
    """The run was cancelled from outside."""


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
    # PyTorch reports device faults as RuntimeError, or a subclass, with the backend's name in the text.
    markers = ("cuda", "cublas", "cudnn", "nccl", "hip error", "mps backend", "out of memory", "can't allocate memory")
    return isinstance(error, RuntimeError | AssertionError) and any(word in str(error).lower() for word in markers)


def missing_extra(feature: str, extra: str) -> RecipeError:
    return RecipeError(
        f"{feature} needs the '{extra}' extra. In a checkout of h5press, run: pip install \".[{extra}]\"  "
        f'From a wheel or a git URL: pip install "h5press[{extra}] @ URL"'
    )
