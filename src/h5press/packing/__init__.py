"""Turns a source into a pack. Start reading at stages.py."""
