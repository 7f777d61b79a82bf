"""Recognises the inputs that have been evaluated before."""

from functools import partial
from itertools import chain, repeat

import numpy as np

from h5press.dependencies.files import hash_files
from h5press.packing.job import Job
from h5press.packing.workers.context import Handle
from h5press.packing.workers.pool import IO_THREADS
from h5press.sources.inputs import stamp_files
from h5press.storage.files import Array
from h5press.storage.hashes import lookup

_MANY_FILES, _STAMP_SECONDS = 100_000, 3e-6


def _stamps(handle: Handle, indices: Array) -> tuple[Array, Array]:
    """0 where one cannot be trusted."""
    source = handle.context().source
    found = map(stamp_files, map(source.files, indices.tolist()), repeat(source.store))
    return indices, np.array([stamp if is_trusted else 0 for stamp, is_trusted in found], np.uint64)


def _contents(handle: Handle, indices: Array) -> tuple[Array, Array]:
    """0 where a file has changed meanwhile. One that has only grown old enough to be trusted has not."""
    source = handle.context().source
    files, store = list(map(source.files, indices.tolist())), source.store
    before = [stamp_files(paths, store) for paths in files]
    with store.reading_ahead(chain.from_iterable(files)):
        hashes = [hash_files(paths, stamp * is_trusted, store) for paths, (stamp, is_trusted) in zip(files, before)]
    is_same = [stamp_files(paths, store)[0] == stamp for paths, (stamp, _) in zip(files, before)]
    return indices, np.array(hashes, np.uint64) * np.array(is_same, bool)


def identify(job: Job, survey: Array, known: Array) -> Array:
    """The survey with real stamps and fingerprints, for the inputs whose keys are known. Content is read only
    where the stamp has changed."""
    if not job.source.has_files:
        return survey
    current = survey.copy()
    current["stamp"] = current["fingerprint"] = 0

    def with_facts(indices: Array, hashes: Array) -> Array:
        found: Array = np.where(hashes, hashes ^ survey["fingerprint"][indices], 0)
        return found

    familiar = np.flatnonzero(lookup(known["key"], survey["key"]) >= 0)
    if is_many := len(familiar) > _MANY_FILES and not job.source.store.listed:
        job.workers.expect(len(familiar) * _STAMP_SECONDS, 0)
    tasks = [familiar[at : at + 8192] for at in range(0, len(familiar), 8192)]
    for indices, hashes in (job.workers.map if is_many else map)(partial(_stamps, job.handle), tasks):
        job.check_cancelled()
        current["stamp"][indices] = with_facts(indices, hashes)
    same = lookup(known["stamp"], current["stamp"])
    stamps: Array = current["stamp"]
    fingerprints: Array = current["fingerprint"]
    fingerprints[same >= 0] = known["fingerprint"].take(same.compress(same >= 0))
    touched = familiar.compress(same.take(familiar) < 0)
    fingerprints[touched] = list(map(job.touched.get, stamps.take(touched).tolist()))
    touched = touched.compress(fingerprints.take(touched) == 0)
    job.progress.start("compare", len(touched), "files")
    tasks = [touched[at : at + 256] for at in range(0, len(touched), 256)]
    for indices, hashes in job.workers.map(partial(_contents, job.handle), tasks, IO_THREADS):
        stamps, fingerprints = current["stamp"][indices].tolist(), with_facts(indices, hashes).tolist()
        current["fingerprint"][indices] = list(map(job.touched.remember, stamps, fingerprints))
        job.progress.advance(len(indices))
    return current
