"""Shorten the imports that a command waits for."""

import functools
import gc
import importlib
import sys


@functools.cache
def load(*modules: str) -> None:
    """Hide what the imports make from the collector, which would spend seconds on walking it."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


class _NoPandas:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def spare_pandas() -> None:
    """PyArrow imports pandas only to ask whether an argument is a Series, and tries once.

    After this it takes no data frame, and gives no time in nanoseconds, in this whole process.
    """
    import pyarrow

    sys.meta_path.insert(0, _NoPandas)
    try:
        pyarrow.array([])
    finally:
        del sys.meta_path[0]
