"""The sources of the packs in data/released-splits, which version 0.1.0 wrote with these options."""

from pathlib import Path

OPTIONS = {
    "texts": {"split": {"val": 0.3}},
    "plain.csv": {"split": {"val": 0.3}},
    "keyed.csv": {"split": {"val": 0.3}, "key": "id"},
    "grouped.csv": {"split": {"val": 0.3}, "split_by": "who"},
    "classes.csv": {"split": {"val": 0.3}, "split_by": "who", "columns": {"who": "class"}},
    "numbers": {},
}


def write_sources():
    for row in range(36):
        for path in (Path(f"texts/{'ab'[row % 2]}/{row}.txt"), Path(f"numbers/{row % 12}/{row}.txt")):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"text {row}")
    for name in OPTIONS:
        if name.endswith(".csv"):
            Path(name).write_text("id,who\n" + "".join(f"{row},speaker {chr(97 + row % 20)}\n" for row in range(60)))
