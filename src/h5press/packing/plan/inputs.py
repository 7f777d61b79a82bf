"""Recognises the inputs that have been evaluated before."""

from functools import partial

import numpy as np

from h5press.packing.dependencies.files import hash_files, stamp_files
from h5press.packing.job import Job
from h5press.packing.workers.context import Handle
from h5press.packing.workers.pool import IO_THREADS
from h5press.storage.files import Array


def lookup(known: Array, wanted: Array) -> Array:
    """Where each wanted hash is among the known ones, or -1. Zero matches nothing."""
    if not len(known):
        return np.full(len(wanted), -1)
    if len(known) == len(wanted) and known.all() and np.array_equal(known, wanted):
        return np.arange(len(known))
    order = np.argsort(known, kind="stable")
    found = order[np.minimum(np.searchsorted(known[order], wanted), len(known) - 1)]
    return np.where((known[found] == wanted) & (wanted != 0), found, -1)


def _inspect(handle: Handle, contents: bool, task: tuple[Array, Array]) -> tuple[Array, Array]:
    """The stamps, or the content hashes, of some inputs."""
    source, (indices, facts) = handle.context().source, task
    found = []
    for index, seed in zip(indices.tolist(), facts.tolist()):
        paths = source.files(index)
        stamp, trusted = stamp_files(paths)
        value = hash_files(paths, stamp * trusted) if contents else stamp * trusted
        found.append(value and value ^ seed)
    return indices, np.array(found, np.uint64)


def identify(job: Job, survey: Array, known: Array) -> Array:
    """The survey with real stamps and fingerprints, for the inputs whose keys are known. Content is read only
    where the stamp has changed."""
    if not job.source.has_files:
        return survey
    current = survey.copy()
    current["stamp"] = current["fingerprint"] = 0

    def tasks(indices: Array, size: int) -> list[tuple[Array, Array]]:
        return [
            (indices[at : at + size], survey["fingerprint"][indices[at : at + size]])
            for at in range(0, len(indices), size)
        ]

    familiar = np.flatnonzero(lookup(known["key"], survey["key"]) >= 0)
    for task in tasks(familiar, 4096):
        job.check_cancelled()
        current["stamp"][task[0]] = _inspect(job.handle, False, task)[1]
    same = lookup(known["stamp"], current["stamp"])
    current["fingerprint"][same >= 0] = known["fingerprint"][same[same >= 0]]
    touched = familiar[same[familiar] < 0]
    current["fingerprint"][touched] = list(map(job.touched.get, current["stamp"][touched].tolist()))
    touched = touched[current["fingerprint"][touched] == 0]
    job.progress.start("compare", len(touched), "files")
    for indices, hashes in job.workers.map(partial(_inspect, job.handle, True), tasks(touched, 256), IO_THREADS):
        current["fingerprint"][indices] = list(
            map(job.touched.remember, current["stamp"][indices].tolist(), hashes.tolist())
        )
        job.progress.advance(len(indices))
    return current
