"""Imports a model's files so that two models, or two versions, may each have a `utils.py`.

In a process of its own, a model's folders are simply on `sys.path`.

In a shared process, each load is a private package whose modules get their own `__import__`, which
sends the names of files beside the model into that package. Code that imports by name from
elsewhere (pickle, `importlib.import_module`) finds a stand-in, which forwards to the module of the
model that is running. Closing the last package removes all of this from the interpreter.
"""

import builtins
import importlib
import importlib.metadata
import itertools
import linecache
import logging
import multiprocessing
import os
import pickle
import pkgutil
import sys
import threading
import typing
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from importlib import machinery, util
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from tensorgate.ipc.forks import isolate_forks
from tensorgate.runtimes.base import holds_one_model

log = logging.getLogger("tensorgate")

_numbers = itertools.count(1)
_changing = threading.RLock()
_packages: dict[str, "ModelPackage"] = {}
_stand_ins: set[str] = set()
_path_before: list[str] = []  # `sys.path` as it was before the first model.
_running: ContextVar[str] = ContextVar("running_model_package", default="")


class ModelPackage:
    """The modules of one loaded copy of a model."""

    def __init__(self, *folders: Path, installed_first: bool = False, name: str = "") -> None:
        """With `installed_first`, as in Triton, no file of the model hides an installed module."""
        self.name = name or f"_tensorgate_model_{os.getpid()}_{next(_numbers)}"
        self.folders = [str(folder.absolute()) for folder in folders]
        self.installed_first = installed_first
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._owned: dict[str, bool] = {}
        self._roots = {Path(os.path.normpath(self.folders[0])), folders[0].resolve()}
        self._given_folders = list(self.folders)
        self._added: dict[str, bool] = {}
        is_alone = holds_one_model.is_set()
        self._is_on_path = is_alone and (installed_first or not self._has_name_in_use())
        if self._is_on_path:
            sys.path_hooks.insert(0, self._finder_for)
            start = len(sys.path) if installed_first else 0
            sys.path[start:start] = self.folders
        spec = machinery.ModuleSpec(self.name, None, is_package=True)
        spec.submodule_search_locations = self.folders
        with _changing:
            if not _packages:
                _install_hooks()
            sys.modules[self.name] = util.module_from_spec(spec)
            _packages[self.name] = self

    def _has_name_in_use(self) -> bool:
        """On `sys.path`, a `queue.py` of the model's would lose to the one that we imported."""
        names = {module.name for module in pkgutil.iter_modules(self.folders)} - {"__main__"}
        return bool(names & {*sys.modules, *sys.stdlib_module_names})

    def _finder_for(self, path: str) -> machinery.FileFinder:
        is_own = any(Path(path).is_relative_to(folder) for folder in self.folders)
        if not is_own or "site-packages" in path or not Path(path).is_dir():
            raise ImportError
        return machinery.FileFinder(path, *_LOADERS)

    def activate(self) -> None:
        _running.set(self.name)

    def run(self, file: Path) -> ModuleType:
        self.activate()
        name = f"{self.name}.{file.stem.replace('.', '_')}"
        loader = _SourceLoader(name, str(file))
        spec = util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = util.module_from_spec(spec)
        if self._is_on_path and file.stem.isidentifier():
            found = util.find_spec(file.stem)
            if found and found.origin == str(file.absolute()):  # For a sibling's `import model`.
                sys.modules[file.stem] = module
        loader.exec_module(module)
        return module

    def close(self) -> None:
        with _changing:
            if _packages.pop(self.name, None) is None:
                return
            _forget(self.name)
            if unused := [x for x in sys.path if self.has_added(x) and not _is_added(x)]:
                sys.path = [x for x in sys.path if x not in unused]  # As in `_remove_hooks`.
            for name in list(_stand_ins):
                if not any(package._owned.get(name) for package in _packages.values()):
                    _forget_stand_in(name)
            if not _packages:
                _remove_hooks()
        # A hint such as Optional[Net] is cached by typing, and would keep the whole module alive.
        for clear_cache in getattr(typing, "_cleanups", ()):
            clear_cache()

    def has_added(self, entry: str) -> bool:
        """Whether an entry of `sys.path` is a folder of this model's. It then joins the package,
        or the next version would get this one's modules from `sys.modules`."""
        if self._is_on_path or entry in _path_before or not isinstance(entry, str):
            return False
        if entry not in self._added:
            folder = Path(os.path.normpath(Path(entry).absolute()))
            is_own = any(map(folder.is_relative_to, self._roots)) and not _holds_libraries(folder)
            if is_own and str(folder) not in self.folders:
                self.folders.append(str(folder))
                self._owned = {name: True for name, owned in self._owned.items() if owned}
            self._added[entry] = is_own
        return self._added[entry]

    def owns(self, name: str) -> bool:
        """As for a script: a file beside it wins, a bare folder only if nothing is installed."""
        top = name.partition(".")[0]
        if top not in sys.modules or top in _stand_ins:
            for entry in sys.path:
                self.has_added(entry)
        if top not in self._owned:
            if self._is_on_path or not (spec := _find_in(self.folders, top)):
                self._owned[top] = False
                return False
            beside = _find_in(self._given_folders, top)
            wins = bool(beside and beside.loader) and not self.installed_first
            self._owned[top] = wins or not _is_installed(top)
            if self.hides(top):
                log.warning(
                    "%s has the name of an installed module. Import statements, pickle and joblib "
                    "get the model's file; importlib and other loaders get the installed one",
                    spec.origin,
                )
        return self._owned[top]

    def hides(self, name: str) -> bool:
        """Whether a module of the model's shares its name with an installed one."""
        return self.owns(name) and _is_installed(name.partition(".")[0])

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.name}.{name}")

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self.owns(top):
            if not level and top in _stand_ins:
                _forget_stand_in(top)  # It was made for another model's file.
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist, 0)
        if isinstance(fromlist, list) and not fromlist:
            # C code such as pickle's imports this way, and then looks in sys.modules.
            if self.hides(name):
                sys.modules[name] = _OneLookup(name, self.module(name))
            else:
                importlib.import_module(name)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]


def running_package() -> ModelPackage | None:
    """A thread that a model started has no context, but the model's code is on its stack."""
    if package := _packages.get(_running.get()):
        return package
    frame: FrameType | None = sys._getframe()
    while frame and not package:
        package = _packages.get(str(frame.f_globals.get("__name__")).partition(".")[0])
        frame = frame.f_back
    return package


def _owner_of(name: str) -> ModelPackage | None:
    package = running_package()
    return package if package and package.owns(name) else None


def _is_installed(name: str) -> bool:
    if name in sys.modules and name not in _stand_ins:
        return True
    finders = [x for x in sys.meta_path if x not in (_FIRST_FINDER, _LAST_FINDER)]
    path = [entry for entry in sys.path if not _is_added(entry)]
    return any(
        finder.find_spec(name, path if finder is machinery.PathFinder else None)
        for finder in finders
        if hasattr(finder, "find_spec")
    )


def _is_added(entry: str) -> bool:
    return entry not in _path_before and any(x.has_added(entry) for x in list(_packages.values()))


def _holds_libraries(folder: Path) -> bool:
    """Installed or compiled packages may not work under other names, nor load twice."""
    return not folder.is_dir() or any(folder.glob("*.dist-info")) or any(folder.rglob("*.so"))


def _forget(package: str) -> None:
    prefix = f"{package}."
    for name in [x for x in list(sys.modules) if x.startswith(prefix) or x == package]:
        module = sys.modules.pop(name, None)
        if not isinstance(module, _StandIn):
            linecache.cache.pop(getattr(module, "__file__", None) or "", None)


def _forget_stand_in(name: str) -> None:
    _stand_ins.discard(name)
    if isinstance(sys.modules.get(name), _StandIn):
        _forget(name)


class _SourceLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # No bytecode cache: it misses an edit of equal size within one second.
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        if package := _packages.get(self.name.partition(".")[0]):
            vars(module)["__builtins__"] = package.builtins
        super().exec_module(module)


_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (_SourceLoader, machinery.SOURCE_SUFFIXES),
)


def _find_in(folders: Sequence[str], fullname: str) -> machinery.ModuleSpec | None:
    """As on `sys.path`: the first module or package, or else all bare folders of that name."""
    bare: list[str] = []
    for folder in folders:
        if spec := machinery.FileFinder(folder, *_LOADERS).find_spec(fullname):
            if spec.loader:
                return spec
            bare += spec.submodule_search_locations or ()
    spec = machinery.ModuleSpec(fullname, None)
    spec.submodule_search_locations = bare
    return spec if bare else None


class _StandIn(ModuleType):
    """Forwards every attribute, so that introspection sees the real module."""

    def __getattribute__(self, attribute: str) -> Any:
        target = None if attribute == "__class__" else _target_of(self)
        return super().__getattribute__(attribute) if target is None else getattr(target, attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        target = _target_of(self)
        if target is None:
            super().__setattr__(attribute, value)
        elif not isinstance(value, _StandIn):  # The real package has its real submodule.
            setattr(target, attribute, value)

    def __dir__(self) -> Iterable[str]:
        if (target := _target_of(self)) is None:
            raise ImportError(f"module {self.__name__!r} belongs to a model that is not running")
        return dir(target)


def _target_of(stand_in: _StandIn) -> ModuleType | None:
    own = ModuleType.__getattribute__(stand_in, "__dict__")
    if "_is_forwarding" not in own:
        return None
    package = running_package() or _only_user_of(own["__name__"])
    if not (package and package.owns(own["__name__"])):
        return None
    try:
        return package.module(own["__name__"])
    except ModuleNotFoundError as error:
        if not f"{package.name}.{own['__name__']}.".startswith(f"{error.name}."):
            raise
        return None  # Another model's package of this name has that submodule.


def _only_user_of(name: str) -> ModelPackage | None:
    """For a pool's thread, which may have none of the model's code on its stack."""
    users = [x for x in list(_packages.values()) if x._owned.get(name.partition(".")[0])]
    return users[0] if len(users) == 1 else None


class _OneLookup(ModuleType):
    """Takes an installed module's entry in `sys.modules` until pickle has looked up one name."""

    def __init__(self, name: str, module: ModuleType) -> None:
        super().__init__(name)
        self._own, self._installed = module, sys.modules.get(name)

    def __getattr__(self, attribute: str) -> Any:
        if sys.modules.get(self.__name__) is self and not attribute.startswith("__"):
            if self._installed is None:
                del sys.modules[self.__name__]
            else:
                sys.modules[self.__name__] = self._installed
        return getattr(self._own, attribute)


class _StandInLoader(machinery.SourceFileLoader):
    """A file loader, so that `pkgutil.get_data` works before the first import."""

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        _stand_ins.add(spec.name.partition(".")[0])
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).pop("__path__", None)  # Another model must not find this one's submodules.
        vars(module)["_is_forwarding"] = True
        if package := _owner_of(self.name):
            package.module(self.name)  # An import runs the module, and raises its errors.


class _StandInFinder:
    """Last on `sys.meta_path`, so that it never hides an installed module."""

    def find_spec(self, fullname: str, *_: object) -> machinery.ModuleSpec | None:
        package = _owner_of(fullname)
        real = package and util.find_spec(f"{package.name}.{fullname}")
        if not real:
            return None
        loader = _StandInLoader(fullname, real.origin or "")
        spec = machinery.ModuleSpec(fullname, loader, origin=real.origin)
        if real.submodule_search_locations is not None:
            spec.submodule_search_locations = list(real.submodule_search_locations)
        return spec

    def iter_modules(self, prefix: str) -> Iterable[tuple[str, bool]]:
        """For `pkgutil.iter_modules()` with no path."""
        package = running_package()
        found = pkgutil.iter_modules(package.folders, prefix) if package else ()
        return [(module.name, module.ispkg) for module in found]

    def find_distributions(self, context: Any) -> Iterable[importlib.metadata.Distribution]:
        """For packages that `pip install --target` put beside the model."""
        package = running_package()
        if not package or context.path is not sys.path or package.folders[0] in sys.path:
            return ()
        beside = importlib.metadata.DistributionFinder.Context(
            name=context.name, path=package.folders
        )
        return importlib.metadata.MetadataPathFinder().find_distributions(beside)


class _PackageFinder:
    """First on `sys.meta_path`. It finds the submodules of private packages and of stand-ins."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: object = None
    ) -> machinery.ModuleSpec | None:
        top, _, rest = fullname.partition(".")
        if path is None:  # Python's own finder would share what is in a model's added folder.
            is_private = any(map(_is_added, sys.path)) and not _is_installed(top)
            return _LAST_FINDER.find_spec(top) if is_private else None
        if top not in _packages:
            return _LAST_FINDER.find_spec(fullname) if top in _stand_ins else None
        spec = _find_in(path, fullname)
        if spec and _packages[top]._is_on_path and not rest.count("."):
            plain = util.find_spec(rest)
            if plain and plain.origin == spec.origin:
                return machinery.ModuleSpec(fullname, _AliasLoader(rest, ""))
        return spec


class _AliasLoader(machinery.SourceFileLoader):
    """On `sys.path`, `from . import utils` gives the same module as `import utils`."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.name)


_FIRST_FINDER = _PackageFinder()
_LAST_FINDER = _StandInFinder()
_find_class = pickle._Unpickler.find_class


def _find_own_class(unpickler: Any, module: str, name: str) -> Any:
    """For the unpickler that is written in Python, which joblib extends.

    cloudpickle stores a whole module as a call to its `subimport`.
    """
    if name == "subimport" and "cloudpickle" in module and (running := running_package()):
        return lambda x: running.module(x) if running.owns(x) else importlib.import_module(x)
    package = _owner_of(module)
    return _find_class(unpickler, f"{package.name}.{module}" if package else module, name)


class _PackagesForChild:
    """Pickled into each process that multiprocessing spawns, before the function that it runs."""

    def __reduce__(self) -> tuple[Any, ...]:
        # All of them: a pool replaces its workers from a thread that belongs to no model.
        found = [
            (x.name, x.folders, x.installed_first, x._is_on_path) for x in list(_packages.values())
        ]
        running = running_package()
        return _reopen, (found, running.name if running else "")


def _reopen(packages: list[tuple[str, list[str], bool, bool]], running: str) -> object:
    for name, folders, installed_first, is_on_path in packages:
        if name not in _packages:
            package = ModelPackage(*map(Path, folders), installed_first=installed_first, name=name)
            package._is_on_path = is_on_path  # multiprocessing has passed on `sys.path`.
    _running.set(running)
    return _PackagesForChild()


def _inherited_settings() -> dict[str, object]:
    """multiprocessing copies this into each new `Process`. It has no public hook for that."""
    return typing.cast(dict[str, object], vars(multiprocessing.current_process())["_config"])


def _install_hooks() -> None:
    _path_before[:] = sys.path
    sys.meta_path.insert(0, _FIRST_FINDER)
    sys.meta_path.append(_LAST_FINDER)
    pickle._Unpickler.find_class = _find_own_class  # type: ignore[method-assign,assignment]
    _inherited_settings()[__name__] = _PackagesForChild()


def _remove_hooks() -> None:
    # A new list, as an import on another thread may be going through the old one.
    sys.meta_path = [x for x in sys.meta_path if x not in (_FIRST_FINDER, _LAST_FINDER)]
    pickle._Unpickler.find_class = _find_class  # type: ignore[method-assign]
    _inherited_settings().pop(__name__, None)


# Inside another program, only the forks that models make are ours to change.
isolate_forks(lambda: not holds_one_model.is_set() and running_package() is not None)
