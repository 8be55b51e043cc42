"""What aliases and past orders cost the learner's pipeline, with no broker: CPU, bytes written, memory and restart."""

import time

from stream.learn.learner import warm_up
from tests.support.events import T0, alias, conversion, experiment
from tests.support.group import Group

COUNT, BATCH = 1_000_000, 10_000


def login(n, time_ms):
    return alias(f"user-{n}", f"anonymous-{n}", time_ms)


def order(n, time_ms):
    return conversion(None, time_ms, visitor=f"user-{n}", metric="purchase", value=59.9, id=n)


def main():
    warm_up()
    group = Group(experiment(attribution="visitor", goal={"metric": "purchase", "value": True}))
    print("| Record | CPU µs | Bytes to the visitors topic |\n|---|---|---|")
    for step, (name, record) in enumerate({"A new alias": login, "Its repeat": login, "An order": order}.items()):
        seconds = written = 0
        for start in range(0, COUNT, BATCH):
            time_ms = T0 + step * COUNT + start
            records = [record(n, time_ms) for n in range(start, start + BATCH)]
            started = time.process_time()
            group.add_conversions(records)
            group.advance(time_ms + BATCH)
            entries = list(group.journal.drain_visitors())
            seconds += time.process_time() - started
            written += sum(len(value) for value, _ in entries)
            group.visitor_entries += entries
        print(f"| {name} | {seconds / COUNT * 1e6:.1f} | {written / COUNT:.0f} |", flush=True)
    group.advance(T0 + 10 * COUNT)
    join = group.pipeline._join
    for name, table in (("aliases", join._store.links), ("orders", join._store.orders)):
        held = sum(part.nbytes for part in (table._rows, table._heads, table._next))
        print(f"{table.size:,} {name} are held in {held / table.size:.0f} bytes each")
    started = time.process_time()
    group.restart()
    print(f"A restart takes them in again in {time.process_time() - started:.1f} s of CPU")


if __name__ == "__main__":
    main()
