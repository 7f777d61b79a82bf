"""From finished rows to the files of a version: what to copy, and copying it."""
