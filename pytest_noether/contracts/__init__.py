"""Declared and recorded contracts, the batches generated from them, and symmetries."""
