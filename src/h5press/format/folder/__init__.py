"""Folder packs: a version, its digest, and the history of versions."""
