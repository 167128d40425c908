"""The dataset base class and its wrappers."""
