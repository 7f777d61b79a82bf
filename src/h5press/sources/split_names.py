"""Tells from the names of folders, files or keys whether they are splits."""

import re
from collections.abc import Collection

TRAINING = ("train", "training")
_SPLITS = {*TRAINING, "val", "valid", "validation", "dev", "test", "testing", "eval", "trainval"}
_SPLITS |= {"development", "evaluation", "holdout", "query"}
_FILLERS = {"set", "sets", "data", "dataset", "split", "images", "imgs", "audio", "files", "of"}
_BETWEEN_WORDS = re.compile(
    r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?i:(?<=train)|(?<=test)|(?<=val))(?=(?:set|data)(?![a-z]))"
)


def words_of(name: str) -> list[str]:
    spaced = _BETWEEN_WORDS.sub(" ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


def split_word(name: str) -> str | None:
    found = _SPLITS.intersection(words_of(name))
    return found.pop() if len(found) == 1 else None


def is_plainly_a_split(name: str) -> bool:
    """`train_set` and `test1` are. `train_station` is one only among other splits."""
    others = (word for word in words_of(name) if word not in _SPLITS)
    return bool(split_word(name)) and all(word in _FILLERS or word.isdigit() or len(word) == 1 for word in others)


def as_splits(names: Collection[str]) -> dict[str, str]:
    """The split that each name stands for, or nothing unless all are splits. Two of one kind keep their names."""
    words = {name: split_word(name) or "" for name in names}
    kinds = list(words.values())
    if not all(kinds) or (len(set(kinds)) < 2 and not all(map(is_plainly_a_split, names))):
        return {}
    return {name: word if kinds.count(word) == 1 else name.lower() for name, word in words.items()}
