"""Kernels that were compiled before the tests began. Each test that compiled its own would take 40 seconds more."""

import os
import shutil
from pathlib import Path

# A NUMBA_CACHE_DIR that has just what deploy/image/compile.py put there, from this checkout. `make test` makes one.
COMPILED = Path(folder) if (folder := os.environ.get("MVT_TEST_KERNELS")) else None


def copy_into(package):
    """To where numba looks for the kernels of this copy of `stream`. It checks each against its source's hash."""
    for folder in COMPILED.iterdir() if COMPILED else ():
        name = folder.name.rpartition("_")[0]  # a package's name, and a hash of its path
        shutil.copytree(folder, package / ("" if name == "stream" else name) / "__pycache__", dirs_exist_ok=True)
