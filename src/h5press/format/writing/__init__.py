"""Writes rows as a pack file."""
