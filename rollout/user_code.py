"""A function that a setting names, such as a reward, a transform, a tool or an environment's class.

Settings hold strings. `UserCode.parse` is the only place that takes one apart. The record is then what is loaded, sent
to actors, bundled into manifests and compared on a resume.
"""

import filecmp
import importlib.util
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self
from weakref import WeakKeyDictionary

from policy.base.errors import PacelineError
from policy.base.redaction import one_line
from policy.base.storage import Mirror, is_remote

OBJECT_PREFIX = "python:"
"""In a setting, this marks the name of an object that a script passed to `train`."""
# A module needs a dot. A bare name would be a file's, which only the driver might find by that name.
DOTTED_MODULE = re.compile(r"\w+(\.\w+)+")
ERROR_CHARACTERS = 2000
"""How much of an error's text a message quotes."""


class Kind(Enum):
    BUILT_IN = auto()
    """A bare name, such as `math`. The code that reads the setting knows which names there are."""
    FILE = auto()
    """`file.py:function`, on a disk or in a bucket."""
    MODULE = auto()
    """`package.module:function`, which is installed wherever it runs."""
    OBJECT = auto()
    """`python:NAME`, which a script passed to `train`."""


@dataclass(frozen=True)
class UserCode:
    setting: str
    """The setting that names the function, for messages."""
    kind: Kind
    place: str
    """What stands before the last colon, such as a file's path or a module's name."""
    name: str
    content: bytes | None = field(default=None, repr=False)
    """A file's text as the driver read it, or a script's pickled object. It travels with the record."""
    description: str = field(default="", repr=False)
    """The source and the numbers of a script's object, which a resume compares in place of its pickle."""
    position: int | None = None
    """If `content` pickles a list of objects, so that they keep their common variables, this is the object's index."""

    @classmethod
    def parse(cls, setting: str, entry: str) -> Self:
        """Takes one entry of a setting apart. This reads nothing and never fails: `load` reports a bad entry."""
        place, colon, name = entry.rpartition(":")
        if not colon:
            kind = Kind.BUILT_IN
        elif entry.startswith(OBJECT_PREFIX):
            kind = Kind.OBJECT
        elif place.endswith(".py"):
            kind = Kind.FILE
        else:
            kind = Kind.MODULE
        return cls(setting, kind, place, name)

    def __str__(self) -> str:
        """Returns the entry as a setting spells it."""
        return self.name if self.kind is Kind.BUILT_IN else f"{self.place}:{self.name}"

    def moved_to(self, place: str) -> Self:
        """Returns the same function under the path that its file has for another process or machine."""
        return replace(self, place=place)

    def pinned(self) -> Self:
        """Returns a record that holds its file's present text, so that later edits of the file do not change it."""
        if self.kind is not Kind.FILE:
            return self
        return replace(self, content=self.file_content())

    def file_content(self) -> bytes:
        """Returns the text that was pinned, or else reads the file."""
        if self.content is not None:
            return self.content
        file = self._local_file()
        if not file.is_file():
            raise PacelineError(f"{self.setting}: there is no file {file}. Check the path.")
        try:
            return file.read_bytes()
        except OSError as error:
            raise self._cannot_import(file, error) from error

    def load(self) -> Callable[..., Any]:
        """Returns the function. A process imports or unpickles it once, so it keeps its state between calls."""
        if self.kind is Kind.OBJECT and self.content is not None:
            return self._unpickle(self.content)
        if self.kind is Kind.OBJECT:
            raise PacelineError(
                f"{self.setting}: {self} stands for a script's own object. Pass it to paceline.train, or put it in a "
                "file and write file.py:name."
            )
        if self.kind is Kind.FILE:
            return self._function_in(self._import_file())
        if self.kind is Kind.MODULE and DOTTED_MODULE.fullmatch(self.place):
            return self._function_in(self._import_module())
        raise PacelineError(
            f"{self.setting}: {self} names no function. Write file.py:function, or package.module:function."
        )

    def describe_error(self, error: BaseException) -> str:
        """Describes an error in one sentence, with the last line of the user's own file that it passed through."""
        file_name = Path(self.place).name
        frames = traceback.extract_tb(error.__traceback__)
        own_frames = [frame for frame in frames if Path(frame.filename).name == file_name]
        where = f" ({file_name}, line {own_frames[-1].lineno})" if own_frames else ""
        try:
            text = str(error)
        except Exception:
            text = "its message cannot be printed"
        summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
        return f"{one_line(summary, ERROR_CHARACTERS)}{where}."

    def _local_file(self) -> Path:
        if is_remote(self.place):
            return _fetch_with_siblings(self.setting, self.place)
        return Path(os.path.expanduser(self.place)).resolve()

    def _import_file(self) -> ModuleType:
        file = self._local_file()
        source = self.file_content()
        try:
            module = _import_source(file, source)
        except (Exception, SystemExit) as error:
            raise self._cannot_import(file, error) from error
        _check_siblings(self.setting, file, module)
        return module

    def _import_module(self) -> ModuleType:
        try:
            return importlib.import_module(self.place)
        except (Exception, SystemExit) as error:
            raise self._cannot_import(self.place, error) from error

    def _cannot_import(self, what: Path | str, error: BaseException) -> PacelineError:
        return PacelineError(f"{self.setting}: cannot import {what}: {self.describe_error(error)}")

    def _function_in(self, module: ModuleType) -> Callable[..., Any]:
        function: Any = getattr(module, self.name, None)
        # TRL takes a dict of environment factories as well as a single one.
        if callable(function) or (self.setting == "env.factory" and isinstance(function, Mapping)):
            return function
        message = f"{self.setting}: {self.place} has no function {self.name}."
        defined = [name for name, value in vars(module).items() if callable(value)]
        if similar := get_close_matches(self.name, defined, n=1):
            message += f" Did you mean {similar[0]}?"
        raise PacelineError(message)

    def _unpickle(self, content: bytes) -> Callable[..., Any]:
        if self not in _unpickled:
            try:
                if self.position is None:
                    _unpickled[self] = pickle.loads(content)
                else:
                    _unpickled[self] = _unpickle_together(content)[self.position]
            except ImportError as error:
                raise PacelineError(
                    f"{self.setting}: {self} needs a package that this host lacks: {error}. Install it on every host."
                ) from error
            except Exception as error:
                raise PacelineError(
                    f"{self.setting}: {self} cannot be used outside the script's own process: "
                    f"{self.describe_error(error)} Put it in a file, and pass 'file.py:{self.name}'."
                ) from error
        return _unpickled[self]


_unpickled: WeakKeyDictionary[UserCode, Callable[..., Any]] = WeakKeyDictionary()
"""A script's objects, which may be large. Each is freed with its record."""
_imported_folders: set[str] = set()
"""The folders of the files that this process has imported."""
_imported_files: dict[str, tuple[Path, bytes]] = {}
"""The path and the text of each file that this process has imported, by the name of its module."""


def write_imported_files(folder: Path) -> None:
    """Writes a module for each imported file, so that a process with `folder` on its path can unpickle its functions.

    The module runs the text that was imported here. The file itself may have been edited, or lie on another host.
    """
    for name, (file, source) in _imported_files.items():
        program = f"__file__ = {str(file)!a}\nexec(compile({source!a}, __file__, 'exec'))\n"
        (folder / f"{name}.py").write_text(program)


@lru_cache(maxsize=1)
def _unpickle_together(content: bytes) -> list[Callable[..., Any]]:
    return pickle.loads(content)


@cache
def _import_source(file: Path, source: bytes) -> ModuleType:
    # The module gets a name of its own, so that a file called math.py or rewards.py replaces no other module.
    name = f"_reward_{len(_imported_files)}_{file.stem.replace('.', '_')}"
    _imported_files[name] = file, source
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    _make_siblings_importable(file.parent)
    exec(compile(source, file, "exec"), vars(module))
    return module


def _make_siblings_importable(folder: Path) -> None:
    """Puts the folder on `sys.path`, after the installed packages.

    It goes before the folders of other imported files, since their modules may have the same names.
    """
    _imported_folders.add(str(folder))
    others = [path for path in sys.path if path in _imported_folders and path != str(folder)]
    position = min((sys.path.index(path) for path in others), default=len(sys.path))
    if str(folder) not in sys.path[:position]:
        sys.path.insert(position, str(folder))
    for sibling in folder.glob("*.py"):
        namesake = _file_of_module(sibling.stem)
        if namesake and os.path.dirname(namesake) in others:
            del sys.modules[sibling.stem]


@cache
def _check_siblings(setting: str, file: Path, module: ModuleType) -> None:
    """Refuses a file that meant to import a module beside it, and got an installed module of the same name."""
    for value in vars(module).values():
        name = str(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", ""))
        imported = _file_of_module(name)
        sibling = file.parent / f"{name}.py"
        if not imported or sibling == file or not sibling.is_file() or not os.path.isfile(imported):
            continue
        # Ray puts the driver's folder on its workers' path, so the imported file may be a copy of the sibling.
        if not filecmp.cmp(imported, sibling, shallow=False):
            raise PacelineError(
                f"{setting}: {file} imports {name}, and gets {imported} in place of {sibling}. Rename {sibling.name}."
            )


def _file_of_module(name: str) -> str | None:
    return getattr(sys.modules.get(name), "__file__", None)


@cache
def _fetch_with_siblings(setting: str, url: str) -> Path:
    """Downloads a file from a bucket, with the modules beside it, and returns its local path."""
    folder, _, name = url.rpartition("/")
    return Mirror(setting, folder).fetch(["*.py"]) / name
