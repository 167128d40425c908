"""Make a config's folder importable for a while, so that two folders that each hold a `model.py` do not mix.

A scope owns the modules that are first imported from its folder inside it. Keep one scope for each folder: a second
one imports them afresh.
"""

import importlib.util
import itertools
import os
import site
import sys
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, all_suffixes
from pathlib import Path
from types import ModuleType

from noether_base.config.folders import exists_in

_NEVER_HIDDEN = sys.stdlib_module_names | {"torch", "noether", "noether_base", "pytest_noether", "__main__"}
_SUFFIXES = tuple(all_suffixes())
_MAX_ENTRIES_SEARCHED = 2_000  # for code in one subfolder, which may be a dataset of millions of files


@dataclass
class _Visit:
    """What one entry changed."""

    path_before: list[str]
    path_inside: list[str]
    names: list[str]
    hidden: dict[str, ModuleType]


class ImportScope:
    """A context manager that can be entered again and nested. `modules` holds the folder's modules between entries."""

    def __init__(self, folder: Path, other_roots: Sequence[Path] = ()) -> None:
        self.folder = folder.resolve()
        self.roots = tuple(dict.fromkeys([self.folder, *(root.resolve() for root in other_roots)]))
        self.modules: dict[str, ModuleType] = {}
        self._visits: list[_Visit] = []
        self._added_paths: list[str] = []
        self._listed_at: int | None = None
        self._names: list[str] = []
        self._namespaces: dict[str, list[str]] = {}

    def __enter__(self) -> "ImportScope":
        self._list_folder()
        path_before = list(sys.path)
        sys.path[:] = dict.fromkeys([*map(str, self.roots), *self._added_paths, *path_before])
        names = [name for name in self._names if self._takes_over(name)]
        hidden = _remove_modules(names)
        # An inner scope may have hidden what an outer entry of this one had imported.
        for visit in _open_visits:
            self.modules.update(
                (name, module) for name, module in visit.hidden.items() if self._is_hidden_own(name, visit, names)
            )
        sys.modules.update({name: module for name, module in self.modules.items() if _top(name) in names})
        for name in self._namespaces.keys() & names:
            if name not in sys.modules:
                self._claim_namespace(name)
        self._visits.append(_Visit(path_before, list(sys.path), names, hidden))
        _open_visits.append(self._visits[-1])
        return self

    def __exit__(self, *exception: object) -> None:
        visit = self._visits.pop()
        _open_visits[:] = [other for other in _open_visits if other is not visit]
        own = [name for name in visit.names if name in visit.hidden or self._is_own(sys.modules.get(name))]
        self.modules.update(_remove_modules(own))
        sys.modules.update(visit.hidden)
        # A module that extends the path when it is imported is not imported a second time.
        self._added_paths += [entry for entry in sys.path if entry not in visit.path_inside]
        sys.path[:] = visit.path_before

    def _takes_over(self, name: str) -> bool:
        module = sys.modules.get(name)
        if module is None:
            return True
        if name in _NEVER_HIDDEN or module is self.modules.get(name):
            return False
        return name in self.modules or not self._is_own(module)

    def _is_hidden_own(self, name: str, visit: _Visit, names: list[str]) -> bool:
        return _top(name) in names and self._is_own(visit.hidden.get(_top(name)))

    def _is_own(self, module: ModuleType | None) -> bool:
        attributes = getattr(module, "__dict__", {})
        places = attributes.get("__path__") or [attributes.get("__file__")]
        parents = [str(Path(place).parent) for place in places if isinstance(place, str)]
        return any(parent == str(self.folder) or Path(parent).resolve() == self.folder for parent in parents)

    def _claim_namespace(self, name: str) -> None:
        """Python prefers a module anywhere on the path, such as in another config's folder, to a namespace folder."""
        found = PathFinder.find_spec(name)
        if found is not None and found.origin is not None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = list(self._namespaces[name])
            sys.modules[name] = importlib.util.module_from_spec(spec)

    def _list_folder(self) -> None:
        try:
            modified = self.folder.stat().st_mtime_ns
        except OSError:
            return
        if modified == self._listed_at:
            return
        self._listed_at = modified
        names, self._namespaces = set(), {}
        search = [*map(str, self.roots), *site.getsitepackages()]
        for entry in _entries(str(self.folder)):
            name = entry.name.partition(".")[0]
            if _is_code(entry) or (_is_subfolder(entry) and exists_in(Path(entry), "__init__.py")):
                names.add(name)
            elif _is_subfolder(entry) and name not in _NEVER_HIDDEN and _holds_code(entry.path):
                # A folder without `__init__.py` gives way to an installed package, as in Python: think of `wandb/`.
                spec = PathFinder.find_spec(name, search)
                if spec is not None and spec.origin is None:
                    names.add(name)
                    self._namespaces[name] = [str(root / name) for root in self.roots if (root / name).is_dir()]
        self._names = sorted(names - {"__init__", "__main__"})


_open_visits: list[_Visit] = []


def _top(name: str) -> str:
    return name.partition(".")[0]


def _remove_modules(names: Collection[str]) -> dict[str, ModuleType]:
    """Take top-level modules out of `sys.modules`, with their submodules."""
    removed = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    packages = tuple(f"{name}." for name, module in removed.items() if "__path__" in getattr(module, "__dict__", ()))
    if packages:
        removed |= {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(packages)}
    return removed


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from entries
    except OSError:
        return


def _is_code(entry: os.DirEntry[str]) -> bool:
    name, dot, suffix = entry.name.partition(".")
    return dot + suffix in _SUFFIXES and name.isidentifier()


def _is_subfolder(entry: os.DirEntry[str]) -> bool:
    return entry.name.isidentifier() and entry.name != "__pycache__" and entry.is_dir()


def _holds_code(folder: str) -> bool:
    def walk() -> Iterator[os.DirEntry[str]]:
        queue = deque([folder])
        while queue:
            for entry in _entries(queue.popleft()):
                yield entry
                if _is_subfolder(entry):
                    queue.append(entry.path)

    is_environment = exists_in(Path(folder), "pyvenv.cfg")
    return not is_environment and any(map(_is_code, itertools.islice(walk(), _MAX_ENTRIES_SEARCHED)))
