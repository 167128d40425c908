"""One config's stages, built on first use, for `noether-development` and for the checks."""
