"""Errors about data. The advice is part of the message, since that is all that a loader's worker hands back."""

from collections.abc import Iterable, Mapping
from typing import Any

from noether_base.errors import ConfigError, NoetherError, did_you_mean


class DataError(NoetherError, ValueError):
    """The data does not fit the component that was given it."""


class MissingKeyError(NoetherError, KeyError):
    """A sample, batch or dataset lacks a key that was asked for."""


class UnknownPropertyError(NoetherError, AttributeError):
    """A property filter includes a name that the dataset does not provide."""


def with_suggestion(message: str, name: object, options: Iterable[object]) -> str:
    return f"{message}. {did_you_mean(name, options) or ''}".rstrip()


def require(values: Mapping[str, Any], key: str, reader: object, holder: str = "the sample") -> Any:
    """`values[key]`, or an error that says who asked for it and offers the nearest key."""
    try:
        return values[key]
    except KeyError:
        message = f"{type(reader).__name__} needs {key!r}, which is not in {holder}"
        raise MissingKeyError(with_suggestion(message, key, values)) from None


class NoSuchSplitError(ConfigError):
    """The data module does not offer this split, which only running it can show."""


class UnsupportedLoaderError(ConfigError):
    """It is not a DataLoader that makes batches of single samples."""
