"""Read and write `<config>.contract.yaml`."""

import re
from pathlib import Path
from typing import Any

import yaml

from noether_base.errors import ConfigError, Location
from noether_base.redaction import redacted_data, with_values
from pytest_noether.contracts.schema import Recorded, validated
from pytest_noether.engine import side_files

VERSION = 2
RECORD_AGAIN = "Record it again with --noether-record."
_HEADER = "# Written by `pytest --noether-record`. To override an entry, put it under `contract:` in the config.\n"
_RECIPE_DEPTH = 4  # of `stand_in.<dataset>.fields.<key>` and `datasets.<name>.statistics.<key>`


class NewerFormatError(ConfigError):
    """A later release wrote the file, so it is neither read nor replaced."""


def as_written(path: Path) -> Any:
    return side_files.as_written(path, RECORD_AGAIN)


def read(path: Path) -> Recorded:
    values = as_written(path)
    version = values.get("version") if isinstance(values, dict) else None
    if type(version) is not int:
        raise ConfigError(f"{path.name} states no format version", location=Location(path), hint=RECORD_AGAIN)
    if version > VERSION:
        raise NewerFormatError(
            f"{path.name} has format version {version}, and this pytest-noether knows only up to {VERSION}",
            location=side_files.locate(path, ("version",)),
            hint="Upgrade pytest-noether, or delete the file and record it again.",
        )
    try:
        return validated(Recorded, redacted_data(values, with_values))
    except ConfigError as error:
        place = side_files.locate(path, error.at or ())
        raise ConfigError(f"{path.name} is damaged: {error.message}", location=place, hint=RECORD_AGAIN) from None


def read_unless_damaged(path: Path) -> Recorded | None:
    """The contract in a file that is about to be replaced."""
    try:
        return read(path)
    except NewerFormatError:
        raise
    except ConfigError:
        return None


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `layers.2` before `layers.10`."""
    return [(len(part) if position % 2 else 0, part) for position, part in enumerate(re.split(r"([0-9]+)", name))]


def _laid_out(value: Any, depth: int = 0) -> yaml.Node:
    """Sections are sorted, after the version. A list or a recipe takes one line."""
    if not isinstance(value, dict) or depth == _RECIPE_DEPTH:
        return yaml.representer.SafeRepresenter(default_flow_style=True, sort_keys=False).represent_data(value)
    keys = sorted(value, key=lambda key: natural(str(key)) if depth or key != "version" else [])
    pairs = [(_laid_out(key), _laid_out(value[key], depth + 1)) for key in keys]
    return yaml.MappingNode("tag:yaml.org,2002:map", pairs)


def text_of(sections: dict[str, Any]) -> str:
    return _HEADER + str(yaml.serialize(_laid_out({"version": VERSION, **sections}), allow_unicode=True, width=2**30))
