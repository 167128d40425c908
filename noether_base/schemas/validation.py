"""Validate a loaded config against a schema. Any failure is one `ConfigError` at the key to blame."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from noether_base.config.document import Document
from noether_base.config.splits import names_a_script, split_roles
from noether_base.errors import ConfigError, KeyPath, dotted
from noether_base.redaction import shortened
from noether_base.schemas.strict import UnknownKeyError, known_keys

SchemaT = TypeVar("SchemaT", bound=BaseModel)


def validated(document: Document, schema: type[SchemaT], adapt: Callable[[dict[str, Any]], dict[str, Any]]) -> SchemaT:
    """`adapt` rewrites the sections into the form that the schema has. Helper keys are left out."""
    values = document.values
    _check_stages(values, schema, document)
    _check_roles(values)
    while True:
        adapted = adapt(values)
        try:
            return schema.model_validate(adapted)
        except ValidationError as invalid:
            error = explain(invalid, adapted)
            if not (isinstance(error, UnknownKeyError) and error.at and _may_be_dropped(error, document)):
                raise error from error.__cause__
            values = _without(values, error.at)


def _may_be_dropped(error: UnknownKeyError, document: Document) -> bool:
    """Whether an unknown key is a helper, and no misspelling of a key that its section leaves unset."""
    if not error.at or not document.is_helper(error.at):
        return False
    *parents, key = error.at
    section = functools.reduce(operator.getitem, parents, document.values)  # type: ignore[arg-type]
    unset = (known for known in error.known if known not in section)
    return not any(_is_misspelling(str(key), known, at_the_top=not parents) for known in unset)


def _is_misspelling(written: str, known: str, *, at_the_top: bool) -> bool:
    """Whether one slip of the fingers gives `written`."""
    cuts = [(known[:position], known[position:]) for position in range(1, len(known))]
    slips = {head + tail[1:] for head, tail in cuts[:-1]}  # an inner letter is dropped
    slips |= {head + tail[0] + tail for head, tail in cuts}  # doubled
    slips |= {head[:-1] + tail[0] + head[-1] + tail[1:] for head, tail in cuts}  # swapped
    if at_the_top and "_" not in known:  # other slips give the names of a project's variables: device, speed, mode
        return written in slips
    start = sum(known.startswith(written[: length + 1]) for length in range(len(written)))
    rest, known_rest = written[start:], known[start:]
    return written in slips or rest[1:] in (known_rest, known_rest[1:]) or rest == known_rest[1:]


def _check_stages(values: dict[str, Any], schema: type[BaseModel], document: Document) -> None:
    if names_a_script(values):
        raise ConfigError("a script has no components to build", at=("script",), hint="Check it with pytest.")
    known = known_keys(schema) | {"datamodule", "config_schema_kind"}
    for key in values:  # first, since a misspelt stage is also a missing one
        is_unknown = key not in known and schema.model_config.get("extra") == "forbid"
        if is_unknown and not _may_be_dropped(error := UnknownKeyError(key, known), document):
            raise error
    if "datamodule" in values and "datasets" in values:
        raise ConfigError("'datamodule' stands for 'datasets', so give only one of them", at=("datamodule",))
    if not getattr(schema, "needs_data_and_model", True):
        return
    if not values.get("datasets") and not values.get("datamodule"):
        raise ConfigError(
            "the config has no datasets", at=("datasets",), hint="Add `datasets: {train: {kind: module.Class}}`."
        )
    if values.get("trainer") is not None and values.get("model") is None:
        raise ConfigError("a trainer needs a model, and the config has none", at=("trainer",))


def _check_roles(values: dict[str, Any]) -> None:
    """A config without a model, or with only evaluation data, needs no training set until a run asks for one."""
    roles, stated = split_roles(values), values.get("training_set")
    if "datamodule" in values and stated not in (None, "train"):
        raise ConfigError("a data module trains on its train_dataloader", at=("training_set",), hint="Remove the key.")
    if roles.refusal and (stated is not None or (values.get("model") is not None and not roles.is_evaluation_only)):
        raise roles.refusal


def explain(invalid: ValidationError, values: Any, base: KeyPath = ()) -> ConfigError:
    """The deepest of pydantic's complaints, as an error at its key. `base` is where `values` sits in the config."""
    located = [(_key_path(detail["loc"], values), detail) for detail in invalid.errors(include_url=False)]
    path, detail = max(located, key=lambda pair: (len(pair[0]), pair[1]["type"] == "value_error"))
    at = (*base, *path)
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        cause.at = (*at, *(cause.at or ()))
        return cause
    if detail["type"] == "missing":
        missing = {repr(each["loc"][-1]) for where, each in located if where == path and each["type"] == "missing"}
        keys = f"{'key' if len(missing) == 1 else 'keys'} {', '.join(sorted(missing))}"
        return ConfigError(f"{dotted(at) or 'the config'} needs the {keys}", at=at)
    message = detail["msg"].removeprefix("Value error, ")
    if not isinstance(detail["input"], dict):
        message += f", not {shortened(repr(detail['input']), 60)}" if message.startswith("Input should") else ""
    return ConfigError(f"{dotted(at)}: {message[0].lower()}{message[1:]}" if at else message, at=at)


def _key_path(loc: tuple[str | int, ...], values: Any) -> KeyPath:
    """Keep the parts of a pydantic location that are keys of the config; others name union members or missing keys."""
    path: list[str | int] = []
    for part in loc:
        keys = values if isinstance(values, dict) else range(len(values)) if isinstance(values, list) else ()
        if part in keys:
            path.append(part)
            values = values[part]
    return tuple(path)


def _without(values: Any, path: KeyPath) -> Any:
    pruned = copy.copy(values)
    if len(path) == 1:
        del pruned[path[0]]
    else:
        pruned[path[0]] = _without(values[path[0]], path[1:])
    return pruned
