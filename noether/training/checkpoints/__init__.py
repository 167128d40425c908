"""Saving a run, and picking it up again."""
