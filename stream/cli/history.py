"""`mvt-stream history`."""

from stream.cli.options import Json, Name, print_json, printable, with_kafka
from stream.experiment.spans import format_second, format_time
from stream.kafka.settings import Settings


@with_kafka
def history(name: Name, settings: Settings, json: Json = False) -> None:
    """Show every command, and every step that the learner took by itself: when, who and why."""
    from stream.control.admin import Admin

    admin = Admin(settings)
    version, events = admin.version(name), admin.history(name)
    if json:
        rows = [{"time": format_time(e.time_ms), "by": e.by, "what": e.what, "reason": e.reason} for e in events]
        print_json({"name": name, "version": version, "history": rows})
        return
    width = max((len(printable(event.by)) for event in events), default=0)
    for time_ms, by, what, reason in events:
        why = f" ({reason})" if reason else ""
        print(format_second(time_ms), printable(by).ljust(width), printable(what + why), sep="  ")
