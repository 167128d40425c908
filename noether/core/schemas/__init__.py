"""Config classes. See the end of this file."""
