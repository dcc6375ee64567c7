"""Imports a large module without the garbage collector's pauses."""

import gc
import importlib
import sys


def import_quickly(name: str) -> None:
    """An import makes many objects and no garbage, which the collector would walk meanwhile, later and at exit."""
    if name in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()
