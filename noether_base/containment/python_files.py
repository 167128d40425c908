"""Python's own file functions, sent to the overlay. `pathlib`, `shutil` and the rest are built on these."""

import atexit
import contextlib
import errno
import functools
import os
import shutil
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

from noether_base.containment.overlay import CannotContain, Overlay, discard
from noether_base.containment.patches import Handler, Handlers
from noether_base.containment.state import current, under
from noether_base.ownership import is_installed

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGING_EVENTS = ("os.remove", "os.rename", "os.rmdir", "os.truncate")
_folders_of_modules: weakref.WeakKeyDictionary[ModuleType, list[str]] = weakref.WeakKeyDictionary()
"""Those that each module made on import."""


def _text(overlay: Overlay, path: Any, folder: int | None = None) -> str:
    """A path as text. `folder` is the descriptor that it starts from."""
    text = os.fsdecode(path)
    if folder is None or os.path.isabs(text):
        return text
    return os.path.join(overlay.descriptors.get(folder) or os.readlink(f"/proc/self/fd/{folder}"), text)


def _on_path(keyword: str = "path") -> Callable[[Handler], Handler]:
    """Make a handler of `function(overlay, original, path as text, ...)`, which runs outside of containment."""

    def decorate(function: Handler) -> Handler:
        def handler(overlay: Overlay, original: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            given, rest = (args[0], args[1:]) if args else (kwargs.pop(keyword, os.curdir), ())
            previous = current.set(None)
            try:
                if not isinstance(given, str | bytes | os.PathLike) or given in ("", b""):
                    return original(given, *rest, **kwargs)
                found = function(overlay, original, _text(overlay, given, kwargs.pop("dir_fd", None)), *rest, **kwargs)
                return os.fsencode(found) if type(found) is str and type(os.fspath(given)) is bytes else found
            except OSError as error:
                if error.filename is not None and error.filename2 is None and not isinstance(given, int):
                    error.filename = os.fspath(given)  # not the place in the scratch folder
                raise
            finally:
                current.set(previous)

        return handler

    return decorate


def _reads(follow: bool = True) -> Handler:
    @_on_path()
    def read(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        return original(overlay.for_reading(path, kwargs.get("follow_symlinks", follow)), *args, **kwargs)

    return read


@_on_path()
def _change(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    follow = kwargs.get("follow_symlinks", not original.__name__.startswith("l"))
    return original(overlay.for_changing(path, follow), *args, **kwargs)


def _place_to_open(overlay: Overlay, path: str, flags: int) -> tuple[str, bool]:
    """With it, whether the file must be opened for reading only."""
    if not flags & _WRITES:
        return overlay.for_reading(path, not flags & getattr(os, "O_NOFOLLOW", 0)), False
    if flags & os.O_EXCL and flags & os.O_CREAT:
        return overlay.for_creating(path), False
    if not flags & os.O_CREAT:
        os.stat(overlay.for_reading(path))
    is_append = bool(flags & os.O_APPEND)
    try:
        return overlay.for_writing(path, keeps_content=not flags & os.O_TRUNC, is_append=is_append), False
    except CannotContain:
        if not flags & os.O_RDWR:
            raise
        return overlay.for_reading(path), True  # much code opens a dataset for updating, and only reads it


def _open(overlay: Overlay, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if opener := kwargs.get("opener"):  # it calls `os.open`, on whichever path it likes
        with under(None):
            return original(*args, **{**kwargs, "opener": under(overlay)(opener)})
    return _open_path(overlay, original, *args, **kwargs)


@_on_path("file")
def _open_path(overlay: Overlay, original: Any, path: str, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    meanings = {
        "w": os.O_CREAT | os.O_TRUNC,
        "a": os.O_CREAT | os.O_APPEND,
        "x": os.O_CREAT | os.O_EXCL,
        "+": os.O_RDWR,
    }
    place, is_read_only = _place_to_open(overlay, path, sum(meanings.get(letter, 0) for letter in set(mode)))
    return original(place, "r" + "b" * ("b" in mode) if is_read_only else mode, *args, **kwargs)


def _module_being_imported() -> ModuleType | None:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    name = next((frame.f_globals.get("__name__") for frame in frames), None)
    return None if name in (None, "__main__") else sys.modules.get(str(name))


def restore_folders_of_modules(overlay: Overlay) -> None:
    """A module that is still imported will not make them again."""
    for module, folders in list(_folders_of_modules.items()):
        for folder in folders if sys.modules.get(module.__name__) is module else ():
            with under(overlay), contextlib.suppress(OSError):
                os.makedirs(folder)


def _release_if_temporary(overlay: Overlay, path: str) -> None:
    """What `tempfile` makes in the system's folder is real, so that any library and subprocess can use it."""
    caller, is_temporary = sys._getframe(1), False
    while caller.f_back and caller.f_globals.get("__name__", "").startswith(
        (__package__ or "", "tempfile", "contextlib")
    ):
        is_temporary |= caller.f_globals["__name__"] == "tempfile"
        caller = caller.f_back
    if is_temporary and os.path.dirname(path) == tempfile.gettempdir() and not os.path.lexists(path):
        overlay.release(path)
        if is_installed(caller.f_code.co_filename):  # a library may keep its folder for the life of the process
            return
        if _module_being_imported():  # and so may a module
            atexit.register(discard, [path], os.getpid())
        else:
            overlay.litter.append(path)


@_on_path()
def _open_descriptor(overlay: Overlay, original: Any, path: str, flags: int, mode: int = 0o777) -> int:
    if flags & os.O_EXCL:
        _release_if_temporary(overlay, path)
    place, is_read_only = _place_to_open(overlay, path, flags)
    descriptor: int = original(place, flags & ~_WRITES if is_read_only else flags, mode)
    overlay.descriptors[descriptor] = overlay.logical(path)
    return descriptor


@_on_path()
def _create(overlay: Overlay, original: Any, path: str, *args: Any, **kwargs: Any) -> None:
    _release_if_temporary(overlay, path)
    original(place := overlay.for_creating(path), *args, **kwargs)
    if (folder := overlay.logical(place)) != place and os.path.isdir(place) and (module := _module_being_imported()):
        _folders_of_modules.setdefault(module, []).append(folder)


@_on_path()
def _remove(overlay: Overlay, original: Any, path: str) -> None:
    overlay.remove(path, is_folder=original.__name__ == "rmdir")


def _getcwd(overlay: Overlay, original: Any) -> str:
    return overlay.logical(original())


def _symlink(overlay: Overlay, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    _create(overlay, functools.partial(original, src), dst, *args, **kwargs)


def _link(overlay: Overlay, _: Any, src: Any, dst: Any, **options: Any) -> None:
    """A copy, since a write through a hard link would reach the real file."""
    with under(None):
        source = overlay.for_reading(_text(overlay, src, options.get("src_dir_fd")))
        if os.path.lexists(target := overlay.for_creating(_text(overlay, dst, options.get("dst_dir_fd")))):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), dst)
        shutil.copy2(source, target)


def _rename(
    overlay: Overlay, _: Any, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
) -> None:
    with under(None):
        overlay.rename(_text(overlay, src, src_dir_fd), _text(overlay, dst, dst_dir_fd))


class _Entry:
    """An `os.DirEntry` of a folder that the overlay has changed."""

    def __init__(self, name: Any, path: Any, absolute: str) -> None:
        self.name, self.path, self._absolute = name, path, absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries(contextlib.ExitStack):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        super().__init__()
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)


def _changed_listing(overlay: Overlay, path: Any) -> tuple[str, list[Any] | None]:
    """The folder's absolute path, and its names unless they are the real ones."""
    folder = _text(overlay, os.curdir, path) if isinstance(path, int) else os.fsdecode(path or os.curdir)
    try:
        names = overlay.names_in(folder)
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        raise
    return overlay.logical(folder), names and [os.fsencode(name) if isinstance(path, bytes) else name for name in names]


def _listdir(overlay: Overlay, original: Any, path: Any = None) -> Any:
    with under(None):
        names = None if overlay.is_empty else _changed_listing(overlay, path)[1]
        return original(path) if names is None else names


def _scandir(overlay: Overlay, original: Any, path: Any = None) -> Iterator[Any]:
    with under(None):
        folder, names = ("", None) if overlay.is_empty else _changed_listing(overlay, path)
        if names is None:
            entries: Iterator[Any] = original(path)
            return entries
    start = "" if isinstance(path, int) else path or os.curdir
    return _Entries([_Entry(n, os.path.join(start, n), os.path.join(folder, os.fsdecode(n))) for n in names])


def _find_spec(overlay: Overlay, original: Any, fullname: str, path: Any = None, target: Any = None) -> Any:
    """The import system reads past `os` and `io`."""
    if not overlay.is_empty:
        folders = [each for each in (sys.path if path is None else path) if isinstance(each, str)]
        module = fullname.rpartition(".")[2]
        with under(None):
            path = [place for folder in folders for place in overlay.for_importing(folder, module)]
    return original(fullname, path, target)


def refuse_stray_change(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook, for a file function that was out of reach: held as a default argument, say, or called from C."""
    if event == "open":
        paths = arguments[:1] if arguments[2] & _WRITES else ()
    elif event in _CHANGING_EVENTS:
        paths = arguments[: 2 if event == "os.rename" else 1]
    else:
        return
    if (overlay := current.get()) is None:
        return
    with under(None):
        for path in (os.fsdecode(each) for each in paths if not isinstance(each, int)):
            if not overlay.is_harmless(path):
                raise CannotContain(errno.EACCES, "the checks cannot send this change to a copy of the file", path)


HANDLERS: Handlers = {
    "io:open": _open,
    "io:FileIO": _open,
    "io:open_code": _reads(),
    "importlib.machinery:PathFinder.find_spec": _find_spec,
    "os:open": _open_descriptor,
    "os:listdir": _listdir,
    "os:scandir": _scandir,
    "os:getcwd": _getcwd,
    "os:symlink": _symlink,
    "os:link": _link,
    "os:rename": _rename,
    "os:replace": _rename,
    **{f"os:{name}": _remove for name in ("remove", "unlink", "rmdir")},
    **{f"os:{name}": _create for name in ("mkdir", "mkfifo", "mknod")},
    **{f"os:{name}": _reads() for name in ("stat", "access", "chdir", "statvfs", "listxattr", "getxattr")},
    **{f"os:{name}": _reads(follow=False) for name in ("lstat", "readlink")},
    **{f"os:{name}": _change for name in ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr")},
}
