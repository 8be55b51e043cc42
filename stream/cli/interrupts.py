"""Makes Ctrl-C end a command, wherever it lands.

Python raises KeyboardInterrupt in whatever code is running. Inside a callback from C, as while numba compiles, or
inside a finaliser, the exception is printed and dropped. Inside an import it can turn into another error.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RETRY_SECONDS = 0.05


@contextmanager
def ending_on_interrupt() -> Iterator[None]:
    """SIGTERM is taken as Ctrl-C, so that it too lets a command clean up. Services set handlers of their own."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def try_again(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type not in (KeyboardInterrupt, SystemExit):  # a service's own handler raises the second
            sys.__unraisablehook__(dropped)
            return
        timer = threading.Timer(_RETRY_SECONDS, os.kill, [os.getpid(), signal.SIGTERM])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # a shell has its background jobs ignore Ctrl-C
        signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = try_again
    try:
        yield
    except BaseException:
        if not received:
            raise
    if received:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a retry may still be on its way
        sys.exit(128 + received[0])  # as shells report a process that a signal ended
