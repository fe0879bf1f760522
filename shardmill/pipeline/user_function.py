"""A user's function, for --transform or --score. Planning finds it once, and its source goes to the workers."""

import hashlib
import importlib.util
import linecache
import os
import pickle
import sys
import textwrap
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa

from shardmill.common.cache import Slot, worker_cache
from shardmill.errors import ShardmillError, UsageError
from shardmill.options.read import PASSED_FUNCTIONS, name_of_function
from shardmill.pipeline.own_modules import digest_of_own_modules, imported_names
from shardmill.pipeline.pickled_function import pickle_function
from shardmill.pipeline.transform_imports import allow_imports_from, forget_edited_imports, imports_noted

Columns = dict[str, list[Any]]


class Purpose(NamedTuple):
    """What a function is for."""

    stage: str
    flag: str
    title: str  # Messages call the function by this.


TRANSFORMING = Purpose(stage="transform", flag="--transform", title="the transform")


@dataclass(frozen=True, kw_only=True)
class UserFunction:
    """A function in a form that can be sent to a worker. Call a transform with a batch to get its result."""

    function: str  # its name
    source: bytes  # the file that defines it, or else the function as a pickle
    path: str  # the place of that file
    module: str | None = None  # the module that the file is, if the user named one
    import_root: str  # the folder from which its own imports are found
    version: str  # --transform-version
    imports_digest: str  # a hash of the user's own modules that it imports, or "" if there are none
    pickle_digest: str | None = None  # set if `source` is a pickle
    purpose: Purpose = TRANSFORMING

    @property
    def title(self) -> str:
        return self.purpose.title

    @property
    def slot(self) -> Slot:
        return Slot(self.purpose.stage, "function")

    @property
    def sha256(self) -> str:
        own = self.pickle_digest or hashlib.sha256(self.source).hexdigest()
        return hashlib.sha256((own + self.imports_digest).encode()).hexdigest() if self.imports_digest else own

    def __call__(self, batch: Columns, where: str) -> Columns:
        columns = _as_columns(self.run(batch, where))
        if columns is None:
            raise ShardmillError(
                f"the transform {self.function} didn't return a dict of lists of one length, on {where}."
            )
        return columns

    def run(self, argument: Any, where: str) -> Any:
        """Return whatever the function does. `where` tells the user which records it was given, should it fail."""
        function = self.load()
        try:
            with imports_noted():
                return function(argument)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise ShardmillError(f"{self.title} failed on {where}:\n{_users_traceback(error)}") from None

    def load(self) -> Callable[[Columns], Any]:
        """Return the function. It is made from the very bytes that were hashed, whatever its file holds by now."""
        return worker_cache.shared(self.slot, version=self, load=self._load)

    def _load(self) -> Callable[[Columns], Any]:
        forget_edited_imports()
        allow_imports_from(self.import_root)
        with imports_noted():
            return self._unpickle() if self.pickle_digest else self._run_file()

    def _unpickle(self) -> Callable[[Columns], Any]:
        try:
            function: Callable[[Columns], Any] = pickle.loads(self.source)
        except Exception as error:
            raise UsageError(
                f"a worker can't load the transform {self.function}: {error}. Give it the same packages."
            ) from None
        return function

    def _run_file(self) -> Callable[[Columns], Any]:
        module = types.ModuleType(f"shardmill_transform_{self.sha256[:12]}")
        module.__file__ = self.path
        module.__package__ = (self.module or "").rpartition(".")[0]
        sys.modules[module.__name__] = module
        cloudpickle.register_pickle_by_value(module)  # No other process could import the classes that it defines.
        # Tracebacks then show these lines, also on a worker that doesn't have the file.
        lines = self.source.decode(errors="replace").splitlines(keepends=True)
        linecache.cache[self.path] = (len(self.source), None, lines, self.path)
        try:
            exec(compile(self.source, self.path, "exec"), module.__dict__)
        except Exception as error:
            raise UsageError(f"{self.title} {self.path} can't be loaded:\n{_users_traceback(error)}") from None
        function: Callable[[Columns], Any] | None = getattr(module, self.function, None)
        if not callable(function):
            raise UsageError(f"{self.path} has no function {self.function}. Check {self.purpose.flag}.")
        return function


def pickle_transform(name: str, version: str) -> UserFunction:
    """Return the transform that was passed from Python as a function, and that the option names."""
    passed = PASSED_FUNCTIONS[name]
    pickled = pickle_function(passed)
    return UserFunction(
        function=name_of_function(passed),
        source=pickled.data,
        path=name,
        import_root=os.getcwd(),
        version=version,
        imports_digest=digest_of_own_modules(pickled.modules, os.getcwd()),
        pickle_digest=pickled.digest,
    )


def load_named_function(name: str, version: str, purpose: Purpose = TRANSFORMING) -> UserFunction:
    """Return the function that an option names, as MODULE:FN or FILE.py:FN. This runs its file."""
    target, _, function = name.rpartition(":")
    if not target or not function:
        raise UsageError(f"{purpose.flag} {name} names no function. Write MODULE:FN or FILE.py:FN.")
    is_file = target.endswith(".py")
    path = Path(target).expanduser().absolute() if is_file else _file_of_module(target)
    if path is None or path.suffix != ".py" or not path.is_file():
        raise UsageError(f"{purpose.flag} {name}: can't find {target}. Check the name and the working folder.")
    source = path.read_bytes()
    package = "" if is_file else target.rpartition(".")[0]
    import_root = str(path.parent) if is_file else os.getcwd()
    loaded = UserFunction(
        function=function,
        source=source,
        path=str(path),
        module=None if is_file else target,
        import_root=import_root,
        imports_digest=digest_of_own_modules([package, *imported_names(source, package)], import_root),
        version=version,
        purpose=purpose,
    )
    if forget_edited_imports():
        worker_cache.forget(loaded.slot)
    loaded.load()
    return loaded


def _file_of_module(module: str) -> Path | None:
    allow_imports_from(os.getcwd())
    try:
        with imports_noted():  # Finding a module imports its packages.
            spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def _as_columns(result: Any) -> Columns | None:
    """Return a function's result as lists, or None unless it is a mapping of sequences of one length."""
    if not isinstance(result, Mapping):
        return None
    columns = {}
    for name, values in result.items():
        if isinstance(values, pa.Array | pa.ChunkedArray):
            values = values.to_pylist()
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            return None
        columns[str(name)] = list(values)
    lengths = {len(values) for values in columns.values()}
    return columns if len(lengths) <= 1 else None


def _users_traceback(error: BaseException) -> str:
    """Return the traceback without its first frame, which is shardmill's. It is marked as a quotation."""
    below = error.__traceback__.tb_next if error.__traceback__ else None
    lines = "".join(traceback.format_exception(type(error), error, below)).rstrip()
    return textwrap.indent(lines, "> ")
