"""The demo's learner or worker: `python -m stream.demo.child ROLE BROKER PORT`."""

import os
import sys
import threading

from stream.kafka.embedded import embedded_settings


def _exit_with_parent() -> None:
    while os.read(0, 1):  # the pipe closes however the demo ends
        pass
    os._exit(0)


if __name__ == "__main__":
    role, broker, port = sys.argv[1:]
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    settings = embedded_settings(broker)
    if role == "learner":
        from stream.leader.monitor import Monitor
        from stream.leader.service import run_learner

        run_learner(settings, Monitor(), threading.Event())
    else:
        from stream.worker.process import run_worker

        run_worker(settings, port=int(port))
