"""Schemas, models, optimizers, schedules and callbacks."""
