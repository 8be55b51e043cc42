import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, signal, time
from stream.cli.interrupts import ending_on_interrupt

def interrupt():
    signal.raise_signal(signal.SIGINT)

class Finalised:
    def __del__(self):
        interrupt()

def as_another_error():
    try:
        interrupt()
    except KeyboardInterrupt:
        raise ImportError from None

signal.signal(signal.SIGINT, signal.default_int_handler)
with ending_on_interrupt():
    try:
        {where}
        time.sleep(30)
        print("went on")
    finally:
        print("cleaned up")
"""


@pytest.mark.parametrize("where", ["ctypes.CFUNCTYPE(None)(interrupt)()", "Finalised()", "as_another_error()"])
def test_ctrl_c_ends_a_command_wherever_it_lands(where):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(where=where)], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "cleaned up\n", "")
