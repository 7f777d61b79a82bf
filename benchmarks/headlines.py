"""The figures that docs/performance.md leads with. They are taken from its full tables, so the two cannot drift."""

HEADLINES = {
    "Read shuffled records of numbers": ("loader(), records of numbers", "the best"),
    "Read shuffled records with text": ("loader(), records with text", "the best"),
    "Read shuffled token lists, padded": ("loader(), token lists", "the best"),
    "Read shuffled images of 3 KB": ("loader(), 3 KB images", "the best"),
    "Read shuffled images of 150 KB": ("loader(), 150 KB images", "the best"),
    "Read packed sequences for a language model": ("packed batches", "Hugging Face"),
    "Read JPEGs with a random crop, on one core": ("random crops of 512 x 366 JPEGs, one core, tensors", "ImageFolder"),
    "Read a first epoch from S3, rows of 3 KB": ("first epoch, 3 KB rows", "LitData"),
    "Read a first epoch from S3, rows of 100 KB": ("first epoch, 100 KB rows", "WebDataset"),
    "Pack Python records": ("pack records of numbers", "that infers"),
    "Pack a CSV file": ("pack CSV", "Hugging Face"),
    "Update a folder pack after 1% of 20,000 JPEGs changed": (
        "update 20,000 JPEGs to a folder, 1% edited, added or removed",
        "a full pack",
    ),
}


def headlines(page):
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| ")]
    lines = ["| Job | h5press | Against | Times as fast |", "| --- | --- | --- | --- |"]
    for title, (case, peer) in HEADLINES.items():
        _, ours, against, ratio, *_ = next(row for row in rows if row[0] == case and peer in row[2])
        lines.append(f"| {title} | {ours} | {against.partition(':')[0]} | {ratio.split()[0]} |")
    return "\n".join(lines)
