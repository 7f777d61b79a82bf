"""Wording that messages share."""


def counted(count: int, noun: str) -> str:
    """As in "1 row", "2,000 rows" and "3 classes"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun.endswith('s') else 's'}"
