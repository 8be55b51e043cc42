"""The demo's learner, worker or console: `python -m stream.demo.child ROLE BROKER WORKER_PORT CONSOLE_PORT`."""

import gc
import os
import sys
import threading

from stream.kafka.embedded import embedded_settings


def _exit_with_parent() -> None:
    while os.read(0, 1):  # the pipe closes however the demo ends
        pass
    os._exit(0)


if __name__ == "__main__":
    role, broker, worker_port, console_port = sys.argv[1:]
    gc.set_threshold(50_000)  # imports and the compiler make many objects that stay
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    settings = embedded_settings(broker)
    if role == "learner":
        from stream.leader.monitor import Monitor
        from stream.leader.service import run_learner

        run_learner(settings, Monitor(), threading.Event())
    elif role == "worker":
        from stream.worker.process import run_worker

        run_worker(settings, port=int(worker_port))
    else:
        from stream.console.server import run_console

        run_console(settings, port=int(console_port), worker_url=f"http://127.0.0.1:{worker_port}")
