"""One thin Prefect task for each stage, and the artifacts that they publish."""
