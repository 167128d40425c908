"""The private names of hypothesis that the probes use. Each has a test."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def without_local_constants() -> Iterator[None]:
    """Stop hypothesis from mining the imported modules for values to draw.

    That would write to `.hypothesis/`, and make the draws depend on which configs ran before.
    """
    from hypothesis.internal.conjecture import providers
    from hypothesis.internal.constants_ast import Constants

    original = providers._get_local_constants
    providers._get_local_constants = Constants
    providers.CONSTANTS_CACHE.cache.clear()
    try:
        yield
    finally:
        providers._get_local_constants = original
        providers.CONSTANTS_CACHE.cache.clear()
