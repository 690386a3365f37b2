"""Imports a model's files so that two models, or two versions, may each have a `utils.py`.

Each load is a private package whose modules get their own `__import__`, which sends the names of
files beside the model into that package. `sys.path` is never touched, and closing the package
forgets its modules. Code that imports by name from elsewhere (pickle, `importlib.import_module`)
finds a stand-in, which forwards to the model that is running on that thread.
"""

import builtins
import importlib
import itertools
import linecache
import sys
import typing
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from importlib import machinery, util
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_serials = itertools.count(1)
_packages: dict[str, "ModelPackage"] = {}
_running: ContextVar[str] = ContextVar("running_model_package", default="")


class ModelPackage:
    def __init__(self, *folders: Path, installed_first: bool = False) -> None:
        """With `installed_first`, as in Triton, no file of the model hides an installed module."""
        self.name = f"_tensorgate_model_{next(_serials)}"
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._folders = list(map(str, folders))
        self._installed_first = installed_first
        self._owned: dict[str, bool] = {}
        spec = machinery.ModuleSpec(self.name, None, is_package=True)
        spec.submodule_search_locations = self._folders
        sys.modules[self.name] = util.module_from_spec(spec)
        _packages[self.name] = self
        if _FIRST_FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FIRST_FINDER)
            sys.meta_path.append(_LAST_FINDER)

    def activate(self) -> None:
        _running.set(self.name)

    def run(self, file: Path) -> ModuleType:
        self.activate()
        name = f"{self.name}.{file.stem.replace('.', '_')}"
        loader = _SourceLoader(name, str(file))
        spec = util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    def close(self) -> None:
        _packages.pop(self.name, None)
        _forget(self.name)
        # A hint such as Optional[Net] is cached by typing, and would keep the whole module alive.
        for clear_cache in getattr(typing, "_cleanups", ()):
            clear_cache()

    def owns(self, name: str) -> bool:
        """As for a script: a file beside it wins, a bare folder only if nothing is installed."""
        if name not in self._owned:
            spec = _find_in(self._folders, name)
            if spec is None or (spec.loader is not None and not self._installed_first):
                self._owned[name] = spec is not None
            else:
                self._owned[name] = not _is_installed(name)
        return self._owned[name]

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
            if not level and isinstance(sys.modules.get(top), _StandIn):
                _forget(top)  # It was made for another model's file.
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist, 0)
        if isinstance(fromlist, list) and not fromlist:
            # C code such as pickle's imports this way, and then looks in sys.modules.
            importlib.import_module(name)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]


def _is_installed(name: str) -> bool:
    if name in sys.modules and not isinstance(sys.modules[name], _StandIn):
        return True
    finders = (finder for finder in sys.meta_path if finder is not _LAST_FINDER)
    return any(finder.find_spec(name, None) for finder in finders if hasattr(finder, "find_spec"))


def _forget(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            module = sys.modules.pop(name, None)
            linecache.cache.pop(getattr(module, "__file__", None) or "", None)


class _SourceLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # No bytecode cache: it misses an edit of equal size within one second.
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _packages[self.name.partition(".")[0]].builtins
        super().exec_module(module)


def _find_in(folders: Sequence[str], fullname: str) -> machinery.ModuleSpec | None:
    loaders = [
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
    ]
    specs = (machinery.FileFinder(folder, *loaders).find_spec(fullname) for folder in folders)
    return next(filter(None, specs), None)


class _StandIn(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        package = _packages.get(_running.get())
        if attribute.startswith("__") or not (
            package and package.owns(self.__name__.partition(".")[0])
        ):
            raise AttributeError(f"module {self.__name__!r} has no attribute {attribute!r}")
        return getattr(importlib.import_module(f"{package.name}.{self.__name__}"), attribute)


class _StandInFinder:
    """Last on `sys.meta_path`, so that it never hides an installed module."""

    def find_spec(self, fullname: str, *_: object) -> machinery.ModuleSpec | None:
        package = _packages.get(_running.get())
        if not (package and package.owns(fullname.partition(".")[0])):
            return None
        if util.find_spec(f"{package.name}.{fullname}") is None:
            return None
        return machinery.ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _PackageFinder:
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: object = None
    ) -> machinery.ModuleSpec | None:
        if path and fullname.partition(".")[0] in _packages:
            return _find_in(path, fullname)
        return None


_FIRST_FINDER = _PackageFinder()
_LAST_FINDER = _StandInFinder()
