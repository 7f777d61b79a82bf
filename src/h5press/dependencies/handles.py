"""Objects that stand for something outside the process, or that no result depends on."""

import io
import logging
import mmap
import os
import random
import socket
import stat
import subprocess
import sys
import tarfile
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import h5py
from numpy.lib.npyio import NpzFile
from tqdm import tqdm

from h5press.sources.seeding import is_generator
from h5press.storage.files import FileRef

_HARMLESS = (
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, tqdm, random.Random, ThreadPoolExecutor),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore, type(os.environ)),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
)
_HARMLESS_HOMES = ("loguru", "structlog", "multiprocessing.synchronize")
_CHANNELS = (subprocess.Popen, socket.socket, Connection)
_CHANNEL_HOMES = (
    "multiprocessing.queues",
    "multiprocessing.managers",
    "multiprocessing.sharedctypes",
    "queue",
    "_queue",
)


class Handle(NamedTuple):
    """`parts` are hashed in its place. A path among them makes that file an input."""

    parts: tuple[Any, ...] = ()
    is_stream: bool = False
    is_unreadable: bool = False


def describe(value: Any) -> Handle | None:
    """None for an ordinary object."""
    home = type(value).__module__
    if isinstance(value, _HARMLESS) or is_generator(value) or home.startswith(_HARMLESS_HOMES):
        return Handle()
    if isinstance(value, _CHANNELS) or home in _CHANNEL_HOMES:
        return Handle(is_stream=True)
    if isinstance(value, threading.local):
        return Handle((dict(vars(value)),))
    if isinstance(value, FileRef):
        return Handle((value.path,))
    if isinstance(value, h5py.HLObject) and value and value.file.mode == "r":
        return Handle((value.file.filename, value.name), is_unreadable=not os.path.isfile(value.file.filename))
    if isinstance(value, NpzFile):
        return describe(value.zip) or Handle()
    if isinstance(value, zipfile.ZipFile | tarfile.TarFile):  # which seek before every read
        path = value.filename if isinstance(value, zipfile.ZipFile) else value.name
        return Handle((path,), is_unreadable=not path)
    if isinstance(value, mmap.mmap):
        return Handle((value.closed or value.tell(),), is_unreadable=True)
    if home == "sqlite3":
        return _describe_database(value)
    return _describe_file(value) if isinstance(value, io.IOBase) and not hasattr(value, "getvalue") else None


def _describe_database(value: Any) -> Handle:
    with suppress(Exception):  # it is closed, or belongs to another thread
        return Handle((getattr(value, "connection", value).total_changes,), is_unreadable=True)
    return Handle(is_unreadable=True)


def _describe_file(file: Any) -> Handle:
    if file.closed or file in (sys.stdout, sys.stderr):
        return Handle()
    try:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return Handle(is_stream=True)
        if not file.readable():
            return Handle()  # a log
        name = getattr(file, "name", None)
        return Handle((name, file.tell()), is_unreadable=not isinstance(name, str))
    except OSError:  # text that is being iterated over does not tell its place
        return Handle(is_stream=True)
