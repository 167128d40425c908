"""Digests of the config's data sections and of the project's code that they run, which can be redone without data.

The unit is a name at the top of a file, since a model often shares its file with a dataset.
"""

import ast
import contextlib
import cProfile
import hashlib
import importlib.util
import itertools
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from noether_base import tree
from noether_base.config.kinds import as_mapping
from noether_base.ownership import file_of, is_installed
from noether_base.redaction import redacted_data
from pytest_noether.engine.findings import Undecided, probing
from pytest_noether.lab import Lab

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LAYOUT = ("ctx", "kind", "type_comment")
"""Fields of a node that say nothing of what the code does."""
_READS = 16

Name = tuple[str, str]
"""A file, and a name at its top."""


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _is_a_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _essence(node: Any) -> Any:
    """Without comments, docstrings and layout, and the same in every version of Python, unlike `ast.dump`."""
    if isinstance(node, list):
        return [_essence(each) for each in node if not _is_a_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _LAYOUT)
    return type(node).__name__, [(name, _essence(value)) for name, value in fields if value is not None and value != []]


def _changed_by(node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr) -> list[ast.expr]:
    """A call such as `STEPS.append(flip)` may change what it is a method of."""
    if isinstance(node, ast.Expr):
        called = getattr(node.value, "func", None)
        return [called] if isinstance(called, ast.Attribute) else []
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _leading_names(target: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
        yield from _leading_names(target.value)
    elif isinstance(target, ast.Tuple | ast.List):
        for each in target.elts:
            yield from _leading_names(each)


def _bound_by(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The names that a statement at the top of a file sets or changes, each with the code that counts for it."""
    if isinstance(node, _DEFINITIONS):
        yield node.name, node
    elif isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            alone = type(node)(**{**dict(ast.iter_fields(node)), "names": [alias]})
            yield alias.asname or alias.name.partition(".")[0], alone
    elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr):
        yield from ((name, node) for target in _changed_by(node) for name in _leading_names(target))
    elif not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
        # The head of an `if`, a `for` or a `with` counts for all that its blocks set.
        heads = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr | ast.withitem)]
        inside = [pair for child in ast.iter_child_nodes(node) if child not in heads for pair in _bound_by(child)]
        yield from inside
        yield from itertools.product(dict(inside), heads)


class _Sources:
    def __init__(self) -> None:
        self.names_of = cache(self._names_of)
        self.modules = {file: each for each in list(sys.modules.values()) if (file := _project_file(each))}

    def _names_of(self, file: str) -> dict[str, list[ast.AST]]:
        found: dict[str, list[ast.AST]] = {}
        for name, node in _bound_by(ast.parse(Path(file).read_bytes(), file)):
            found.setdefault(name, []).append(node)
        return found

    def digest(self, file: str, name: str) -> str | None:
        try:
            return _digest(_essence(self.names_of(file)[name]))
        except (OSError, SyntaxError, KeyError):
            return None

    def around(self, code: CodeType) -> Iterator[Name]:
        for name, nodes in self.names_of(code.co_filename).items() if code.co_filename in self.modules else ():
            for node in (each for each in nodes if isinstance(each, ast.stmt) and hasattr(each, "lineno")):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                if first <= code.co_firstlineno <= (node.end_lineno or 0):
                    yield code.co_filename, name

    def with_all_they_use(self, roots: Iterable[Name]) -> set[Name]:
        found, pending = set[Name](), list(roots)
        while pending:
            file, name = each = pending.pop()
            if each not in found and name in self.names_of(file):
                found.add(each)
                pending += (used for node in self.names_of(file)[name] for used in self._used_by(file, node))
        return found

    def _used_by(self, file: str, code: ast.AST) -> Iterator[Name]:
        module, imports = self.modules.get(file), self.names_of(file).get("*", ())
        stars = [_imported(each, module) for each in imports if isinstance(each, ast.ImportFrom)]
        for node in ast.walk(code):
            if isinstance(node, ast.Name):
                yield from ((each, node.id) for each in (file, *map(_project_file, stars)) if each)
            elif isinstance(node, ast.Attribute) and (other := _project_file(_module_at(node.value, module))):
                yield other, node.attr
            elif isinstance(node, ast.ImportFrom) and (other := _project_file(_imported(node, module))):
                yield from ((other, alias.name) for alias in node.names)


def _project_file(module: object) -> str | None:
    file = file_of(module) if type(module) is type(sys) else None
    return file if file and file.endswith(".py") and not is_installed(file) else None


def _module_at(node: ast.expr, within: Any) -> Any:
    """What an expression such as `utils.geometry` stands for, if it leads through modules."""
    owner = _module_at(node.value, within) if isinstance(node, ast.Attribute) else within
    name = getattr(node, "attr", None) or getattr(node, "id", "")
    return vars(owner).get(name) if type(owner) is type(sys) else None


def _imported(node: ast.ImportFrom, within: Any) -> Any:
    package = getattr(within, "__package__", None)
    name = "." * node.level + (node.module or "")
    return sys.modules.get(importlib.util.resolve_name(name, package) if package else name)


def _kinds_in(value: Any) -> Iterator[Name]:
    """What the strings of a section name. An object, or a class without methods, runs no code that would show it."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _kinds_in(each)
    elif isinstance(value, str):
        parts = value.split(".")
        for end in range(1, len(parts)):
            if file := _project_file(sys.modules.get(".".join(parts[:end]))):
                yield file, parts[end]


def _code_run(lab: Lab) -> list[CodeType]:
    """By building each split again, reading some of its samples and collating them."""
    with cProfile.Profile(subcalls=False, builtins=False) as profile:
        for name in lab.draft["datasets"]:
            split, pool = lab.split(name), lab.pool(name)
            dataset = split.dataset
            # One that holds a lock or an LMDB file cannot be built twice. Its `kind` still leads to its code.
            with contextlib.suppress(Undecided), probing("to build it again"):
                dataset = split.new_dataset()
            reads = iter(dataset) if pool.is_stream else map(dataset.__getitem__, pool.indices)
            list(itertools.islice(reads, _READS))
            if lab.outline.has_batches(name):
                split.new_collate()([tree.clone(pool.samples[at % len(pool)]) for at in range(lab.batch_size_of(name))])
    return [entry.code for entry in profile.getstats() if isinstance(entry.code, CodeType)]


def _sections(lab: Lab) -> dict[str, Any]:
    """As they are written, and with paths from where `requires.paths` lead, which is another place on each machine."""
    values = lab.document.public_values
    roots = sorted(map(str, as_mapping(values.get("requires")).get("paths") or ()), key=len, reverse=True)
    found = {f"datasets.{name}": section for name, section in as_mapping(values.get("datasets")).items()}
    found |= {key: values[key] for key in ("datamodule", "training_set") if key in values}

    def from_its_root(text: str) -> str:
        return next((text.removeprefix(root) for root in roots if text.startswith(root)), text)

    return {key: redacted_data(section, from_its_root) for key, section in found.items()}


def _in_any_order(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((str(key), _in_any_order(each)) for key, each in value.items())
    return list(map(_in_any_order, value)) if isinstance(value, list) else value


def _section_digests(lab: Lab) -> dict[str, str]:
    return {key: _digest(_in_any_order(section)) for key, section in _sections(lab).items()}


def _folder(lab: Lab) -> Path:
    assert lab.document.path is not None
    return lab.document.path.parent.resolve()


def _place_of(file: str, module: Any, folder: Path) -> str:
    """A file outside the config's folder may lie elsewhere on another machine, so it goes by its module's name."""
    path = Path(file).resolve()
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(module.__name__)


def _file_at(place: str, folder: Path) -> str:
    if place.endswith(".py"):
        return str(folder / place)
    with contextlib.suppress(ImportError, ValueError):
        return getattr(importlib.util.find_spec(place), "origin", None) or ""
    return ""


def to_record(lab: Lab) -> dict[str, Any]:
    ran, sources = _code_run(lab), _Sources()
    kinds = _kinds_in([lab.document.values.get(key) for key in ("datasets", "datamodule")])
    code: dict[str, dict[str, str | None]] = {}
    for file, name in sources.with_all_they_use([*kinds, *(name for each in ran for name in sources.around(each))]):
        code.setdefault(_place_of(file, sources.modules[file], _folder(lab)), {})[name] = sources.digest(file, name)
    return {"sections": _section_digests(lab), "code": code}


def changed(lab: Lab, sections: dict[str, str], code: dict[str, dict[str, str]]) -> list[str]:
    now, sources = _section_digests(lab), _Sources()
    found = [key for key in {**sections, **now} if sections.get(key) != now.get(key)]
    for place, digests in code.items():
        file = _file_at(place, _folder(lab))
        found += [f"{name} in {place}" for name, digest in digests.items() if sources.digest(file, name) != digest]
    return found
