"""A function from a notebook or a script, as bytes for the workers and as a digest for the shards' keys."""

import dis
import hashlib
import inspect
import io
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from shardmill.errors import UsageError
from shardmill.pipeline.transform_imports import is_library_file

_SIGNATURE_FLAGS = 0xFF  # The higher flags of a code object depend on how its cell was compiled.


class PickledFunction(NamedTuple):
    data: bytes
    digest: str
    modules: set[str]  # The other modules that it uses. The pickle and the digest cover only their names.


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose output is the same in every process, so that it can be hashed.

    It leaves out the name and place of a notebook's cell, and the order of a set. It adds to `modules` the name of
    each module that the pickle uses.
    """

    def __init__(self, sink: io.BytesIO, modules: set[str]) -> None:
        super().__init__(sink)
        self._modules = modules

    def persistent_id(self, value: Any) -> str | None:
        self._modules.update(_modules_used_by(value))
        if isinstance(value, CodeType):
            names = (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars)
            arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_flags & _SIGNATURE_FLAGS)
            return _digest((value.co_code, value.co_exceptiontable, value.co_consts, names, arguments), self._modules)
        if type(value) in (set, frozenset):
            items = sorted(_digest(item, self._modules) for item in value)
            return _digest([type(value).__name__, *items], self._modules)
        if type(value) is str:  # pickle would note which equal texts are one object.
            return ascii(value)
        return None  # Anything else is pickled as usual.


def _modules_used_by(value: Any) -> list[str]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, FunctionType | type):
        return [str(value.__module__)]
    if not isinstance(value, CodeType):
        return []
    names: list[str] = []
    for instruction in dis.get_instructions(value):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
            names.append(module)
        elif instruction.opname == "IMPORT_FROM":
            names.append(f"{module}.{instruction.argval}")
    return names


def _digest(value: Any, modules: set[str]) -> str:
    sink = io.BytesIO()
    _Fingerprinter(sink, modules).dump(value)
    return hashlib.sha256(sink.getvalue()).hexdigest()


def pickle_function(function: Callable[..., Any]) -> PickledFunction:
    """Return a function's pickle and its digest. Both cover the values and functions that it uses, as they are now."""
    inner = function.func if isinstance(function, partial) else function
    module = inspect.getmodule(inner) or sys.modules["__main__"]
    file = getattr(module, "__file__", None)
    is_users_own = bool(file) and not is_library_file(str(file))
    with ExitStack() as stack:
        if is_users_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)  # Pickled by name, an edit would rebuild nothing.
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            modules: set[str] = set()
            digest = _digest(function, modules)
            return PickledFunction(cloudpickle.dumps(function), digest, modules - {module.__name__, "__main__"})
        except Exception as error:
            raise UsageError(
                f"the transform can't be sent to the workers: {error}. Make such objects inside the function, or put "
                'it in a file and pass "FILE.py:FN".'
            ) from None
