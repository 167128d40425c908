"""Small tools that the components share."""
