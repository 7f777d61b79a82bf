"""The limit on the size of the cache."""

import os

from h5press.storage import cache


def test_a_draft_that_is_named_while_the_cache_is_counted_still_counts(monkeypatch):
    monkeypatch.setenv("H5PRESS_CACHE_SIZE", "4MB")
    folder, walk = cache.fetched_folder() / "object" / "zone", os.walk
    folder.mkdir(parents=True)
    (draft := folder / "0-40-0.1.2.3").write_bytes(bytes(2_500_000))

    def overtaken(top):
        listed = list(walk(top))
        if draft.exists():
            draft.rename(folder / "0-40-0")
        return listed

    monkeypatch.setattr(os, "walk", overtaken)
    cache.store(f"{folder}/40-80-0", bytes(2_500_000))
    assert os.listdir(folder) == ["40-80-0"]
