"""The data set base class and its wrappers."""
