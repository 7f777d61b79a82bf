"""The job, its workers and the six stages: scan, infer, create, fill, checksum and attributes."""
