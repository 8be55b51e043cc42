"""Commands import their modules late, so a name that an older library lacks would show only when one is run."""

import importlib
import pkgutil

import stream


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(stream.__path__, "stream.")]
    assert "stream.worker.app" in names
    for name in names:
        if name != "stream.__main__":  # which runs the command line
            importlib.import_module(name)
