"""A private view of the file system: changes go to a scratch folder, and reads look there first.

The scratch folder mirrors each absolute path under `files/`, and has a mark under `deleted/` for each real path that
is hidden. All of that is on disk, so forked workers share the view. Call the methods outside of containment.
"""

import contextlib
import errno
import hashlib
import logging
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import PurePath

from noether_base.containment.places import is_device, is_within, library_caches
from noether_base.containment.state import uncontained

MAX_COPIED_BYTES = 256 * 2**20
"""To change a file in place takes a copy of it, and a check must not copy a whole dataset."""
_MAX_LINKS = 40  # as in Linux


class CannotContain(PermissionError):
    """A change that cannot be sent to the scratch folder, and is refused instead. It is no fault of the code's."""


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        os.unlink(path)


def discard(paths: list[str], process: int) -> None:
    if os.getpid() == process:  # a forked worker ends before its parent
        with uncontained():
            for path in paths:
                _remove(path)


class Overlay:
    def __init__(self) -> None:
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="noether-"))
        self.scratch = os.path.join(scratch, "other")
        """A real folder for any use, which goes with the overlay."""
        self._files, self._deleted = os.path.join(scratch, "files"), os.path.join(scratch, "deleted")
        self.litter = [scratch]
        """What `close` removes."""
        self.close = weakref.finalize(self, discard, self.litter, os.getpid())
        self.descriptors: dict[int, str] = {}
        """The path that each descriptor was opened by."""
        self.log_handlers: weakref.WeakSet[logging.Handler] = weakref.WeakSet()
        """Those that write to a file of this view."""
        self._free = [self.scratch, *library_caches()]
        self._kept: set[str] | None = None
        self.keeps_downloads = True
        self._flags = mmap.mmap(-1, 2)  # shared with forks: whether anything was written, and anything deleted

    @property
    def is_empty(self) -> bool:
        return not self._flags[0]

    def logical(self, path: str) -> str:
        """The absolute path that the code means, also if it learnt of one in the scratch folder."""
        path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        if not is_within(path, self._files):
            return path
        rest = path[len(self._files) :] or os.sep
        return rest if os.name == "posix" else f"{rest[1]}:{rest[2:]}"

    def resolve(self, path: str, follow: bool = True) -> str:
        """The path without links and `..`, as this view has them. `follow` is for a link at its very end."""
        resolved, *todo = PurePath(self.logical(path)).parts
        links = 0
        while todo:
            part = todo.pop(0)
            candidate = os.path.join(resolved, part)
            if part == os.pardir:
                os.stat(os.path.join(self.place(resolved), os.curdir))  # it must be a folder
                resolved = os.path.dirname(resolved)
            elif (todo or follow) and not is_device(candidate) and os.path.islink(place := self.place(candidate)):
                if (links := links + 1) > _MAX_LINKS:
                    raise _error(errno.ELOOP, path)
                resolved, *todo = PurePath(self.logical(os.path.join(resolved, os.readlink(place))), *todo).parts
            else:
                resolved = candidate
        return resolved

    def place(self, resolved: str) -> str:
        """Where the content of a path is, or would be."""
        if self.is_empty or self.is_free(resolved):
            return resolved
        copy = self._copy_of(resolved)
        if self._is_hidden(resolved):
            return copy
        return copy if os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(resolved)) else resolved

    def for_reading(self, path: str, follow: bool = True) -> str:
        """The path as it is given, unless this view differs there."""
        if self.is_empty or not path:
            return path
        place = self.place(self.resolve(path, follow))
        with contextlib.suppress(OSError):
            if os.path.samestat(os.lstat(place), os.stat(path, follow_symlinks=follow)):
                return path
        return place

    def for_reading_whole(self, path: str) -> str:
        """For a reader that lists a folder by itself: a place that has all of its entries."""
        resolved = self.resolve(path)
        if os.path.isdir(resolved) and os.path.isdir(self._copy_of(resolved)):
            return self._copy_up(resolved)
        return self.for_reading(path)

    def for_writing(self, path: str, *, keeps_content: bool, is_append: bool = False) -> str:
        """The place at which a file may be created or changed."""
        resolved = self.resolve(path)
        place = self.place(resolved)
        if not os.path.lexists(place):
            return self.for_creating(resolved)
        if place != resolved or self.is_free(resolved):
            return place
        found = os.lstat(resolved)
        is_lock = resolved.endswith(".lock") and not found.st_size  # it must be the one that other processes take
        if is_lock or not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            return resolved
        if not is_append:  # a line more in a log makes no cache stale
            self._stop_keeping()
        if keeps_content:
            return self._copy_up(resolved)
        with open(copy := self._new_copy(resolved), "ab"):
            os.chmod(copy, stat.S_IMODE(found.st_mode))
        return copy

    def for_changing(self, path: str, follow: bool = True) -> str:
        """The place at which a mode, an owner or a time may be set."""
        resolved = self.resolve(path, follow)
        place = self.place(resolved)
        if self.is_free(resolved) or place != resolved or not os.path.lexists(place):
            return place
        if os.path.isdir(place) and not os.path.islink(place):
            os.makedirs(copy := self._new_copy(resolved), exist_ok=True)
            return copy
        return self._copy_up(resolved)

    def for_filling(self, path: str) -> str:
        """The place of a folder that compiled code writes files to."""
        if is_within(place := self.for_changing(path), self._files):
            self._stop_keeping()
        return place

    def for_importing(self, folder: str, module: str) -> list[str]:
        """The places in which to look for a module of a folder, with the one that the code wrote first."""
        copy = self._copy_of(os.path.realpath(self.logical(folder)))
        is_written = any(os.path.exists(os.path.join(copy, name)) for name in (module, f"{module}.py"))
        real = self.logical(folder) if os.path.isabs(folder) else folder  # a package's folder may be the copy
        return [copy, real] if is_written else [real]

    def for_creating(self, path: str) -> str:
        """The place for a new entry. If there is one already, its place, so that the call fails as it would."""
        resolved = self.resolve(path, follow=False)
        if os.path.lexists(place := self.place(resolved)) or self._is_made_free(resolved):
            return place
        parent = os.path.dirname(resolved)
        if not stat.S_ISDIR(os.stat(self.place(parent)).st_mode):
            raise _error(errno.ENOTDIR, path)
        if self._kept is None or not self.keeps_downloads or self._is_hidden(resolved):
            return self._new_copy(resolved)
        os.makedirs(parent, exist_ok=True)
        self._kept.add(resolved)
        return resolved

    def names_in(self, path: str) -> list[str] | None:
        """The entries of a folder; `None` if they are the real ones."""
        if self.is_empty:
            return None
        resolved = self.resolve(path)
        place, copy = self.place(resolved), self._copy_of(resolved)
        if place == resolved and not os.path.isdir(copy):
            return None if self.for_reading(path) is path else os.listdir(place)
        names = dict.fromkeys([*os.listdir(place), *os.listdir(copy)])
        return [name for name in names if os.path.lexists(self.place(os.path.join(resolved, name)))]

    def remove(self, path: str, *, is_folder: bool) -> None:
        resolved = self.resolve(path, follow=False)
        place = self.place(resolved)
        if self.is_free(resolved):
            return os.rmdir(place) if is_folder else os.unlink(place)
        if stat.S_ISDIR(os.lstat(place).st_mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self._entries(resolved):
            raise _error(errno.ENOTEMPTY, path)
        return self._hide(resolved)

    def rename(self, source: str, target: str) -> None:
        old, new = self.resolve(source, follow=False), self.resolve(target, follow=False)
        is_folder = stat.S_ISDIR(os.lstat(self.place(old)).st_mode)
        if old == new:
            return None
        if self.is_free(old) and self.is_free(new):
            return os.replace(old, new)
        if is_within(new, old):
            raise _error(errno.EINVAL, target)
        content = old if self.is_free(old) else self._copy_up(old)
        if os.path.lexists(self.place(new)):
            self.remove(new, is_folder=is_folder)
        if not self.is_free(old) and os.path.lexists(old):
            self._stop_keeping()
        shutil.move(content, self.for_creating(new))
        return None if self.is_free(old) else self._hide(old)

    def is_free(self, resolved: str) -> bool:
        """Whether the real path may be changed: it is no file of the user's."""
        return (
            is_device(resolved)
            or self._is_real_bytecode(resolved)
            or any(is_within(resolved, folder) for folder in self._free)
            or bool(self._kept and not self._kept.isdisjoint([resolved, *map(str, PurePath(resolved).parents)]))
        )

    def is_harmless(self, path: str) -> bool:
        """Whether a change of this very path, sent nowhere else, would spare the user's files."""
        return is_within(path, self._files) or self.is_free(self.resolve(path))

    def release(self, path: str) -> None:
        """Let a path that does not exist yet be real."""
        if not os.path.lexists(resolved := self.resolve(path, follow=False)):
            self._free.append(resolved)

    def is_only_here(self, path: str) -> bool:
        resolved = self.resolve(path)
        return os.path.lexists(self.place(resolved)) and not os.path.lexists(resolved)

    @contextlib.contextmanager
    def keeping_new_files(self) -> Iterator[None]:
        outer, self._kept = self._kept, self._kept if self._kept is not None else set()
        try:
            yield
        finally:
            self._kept = outer

    def _stop_keeping(self) -> None:
        """New files beside an old one that was meant to change would be a cache that looks fresh and is not."""
        self.keeps_downloads &= self._kept is None

    def _is_real_bytecode(self, resolved: str) -> bool:
        """A copy of a package has a `__pycache__` too, in a folder that only this view has."""
        package, found, _ = (resolved + os.sep).partition(f"{os.sep}__pycache__{os.sep}")
        return bool(found) and os.path.isdir(package) and not self._is_hidden(package)

    def _is_made_free(self, resolved: str) -> bool:
        """Whether a new path is free, as is a missing folder above a library's cache."""
        return self.is_free(resolved) or any(is_within(folder, resolved) for folder in self._free)

    def _entries(self, resolved: str) -> list[str]:
        names = self.names_in(resolved)
        return os.listdir(resolved) if names is None else names

    def _copy_of(self, resolved: str) -> str:
        return self._files + resolved if os.name == "posix" else os.path.join(self._files, resolved.replace(":", ""))

    def _new_copy(self, resolved: str) -> str:
        self._flags[0] = 1
        os.makedirs(os.path.dirname(copy := self._copy_of(resolved)), exist_ok=True)
        return copy

    def _copy_up(self, resolved: str) -> str:
        """Make the scratch folder hold all that this view has at a path."""
        place, copy = self.place(resolved), self._new_copy(resolved)
        found = os.lstat(place)
        if stat.S_ISDIR(found.st_mode):
            os.makedirs(copy, exist_ok=True)
            for name in self._entries(resolved):
                self._copy_up(os.path.join(resolved, name))
        elif place != copy:
            if found.st_size > MAX_COPIED_BYTES:
                limit = f"the checks change only copies of files, up to {MAX_COPIED_BYTES >> 20} MB each"
                raise CannotContain(errno.EACCES, limit, resolved)
            shutil.copy2(place, copy, follow_symlinks=False)
        return copy

    def _mark_of(self, resolved: str) -> str:
        return os.path.join(self._deleted, hashlib.sha256(os.fsencode(resolved)).hexdigest())

    def _is_hidden(self, resolved: str) -> bool:
        paths = (resolved, *map(str, PurePath(resolved).parents)) if self._flags[1] else ()
        return any(os.path.exists(self._mark_of(path)) for path in paths)

    def _hide(self, resolved: str) -> None:
        _remove(self._new_copy(resolved))
        if os.path.lexists(resolved):
            self._stop_keeping()
            self._flags[1] = 1
            os.makedirs(self._mark_of(resolved), exist_ok=True)
