"""A function from a notebook or a script, as bytes for the workers and as a digest for the shards' keys."""

import hashlib
import inspect
import io
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType
from typing import Any

import cloudpickle

from shardmill.errors import UsageError

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    """It leaves out what differs from one process to the next: a cell's name and place, and the order of a set."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, CodeType):
            names = (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars)
            arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_flags & 0xFF)
            return _digest((value.co_code, value.co_exceptiontable, value.co_consts, names, arguments))
        if type(value) in (set, frozenset):
            return _digest([type(value).__name__, *sorted(map(_digest, value))])
        return ascii(value) if type(value) is str else None  # pickle would note which equal texts are one object


def _digest(value: Any) -> str:
    sink = io.BytesIO()
    _Fingerprinter(sink).dump(value)
    return hashlib.sha256(sink.getvalue()).hexdigest()


def pickle_function(function: Callable[..., Any]) -> tuple[bytes, str]:
    """Both cover the values and functions that it uses, as they are now, but of other modules only the names."""
    inner = function.func if isinstance(function, partial) else function
    module = inspect.getmodule(inner) or sys.modules["__main__"]
    is_own = not str(getattr(module, "__file__", None) or LIBRARIES[0]).startswith(LIBRARIES)
    with ExitStack() as stack:
        if is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)  # by name, an edit would rebuild nothing
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(function), _digest(function)
        except Exception as error:
            raise UsageError(
                f"the transform can't be sent to the workers: {error}. Make such objects inside the function, or put "
                'it in a file and pass "FILE.py:FN".'
            ) from None
