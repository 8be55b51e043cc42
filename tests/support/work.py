"""A measure of work that, unlike time, is the same on a loaded machine."""

import sys


def lines_run(call):
    """Lines of Python, in any module."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count
