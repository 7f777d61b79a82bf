"""Decides which finished rows to keep, and which inputs to evaluate."""
