"""The pytest plugin. Importing it imports no torch, pydantic or hypothesis."""
