"""Trainers, their loop, and the callbacks that need a trainer's loss."""
