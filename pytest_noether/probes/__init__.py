"""Instruments that checks share."""
