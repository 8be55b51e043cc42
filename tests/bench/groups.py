"""Two groups on the same input topics, under load: their counts, and what another group's record costs a learner.

python -m tests.bench.groups [VISITORS]
"""

import sys
import time

from msgspec.structs import replace

from stream import Admin
from tests.bench.backlog import broker_address, fill, installed
from tests.bench.pages import PAGES, SHOP
from tests.bench.usage import cpu_seconds
from tests.support import two_groups
from tests.support.processes import until
from tests.support.traffic import counted, leading

SPAN_MS = 5 * 3_600_000  # ten windows


def cpu_to_read(site, name, is_done):
    """Less what the same learner takes to start with nothing left to read."""
    seconds = []
    for _ in range(2):
        learner = leading(site.learner())
        until(lambda learner=learner: time.sleep(1) or is_done(learner), 1800)
        seconds.append(cpu_seconds(learner.process.pid))
        counted(site, name)
        learner.process.terminate()
        learner.process.wait()
    return seconds[0] - seconds[1]


def costs(address, page, visitors):
    """Conversions name no experiment, so the other group has to keep them until they expire."""
    with installed(address, [page]) as site:
        other = two_groups.second_group(site)
        Admin(other.settings).apply([replace(page, name="other")])
        records = fill(site, [page], visitors, SPAN_MS)
        own = cpu_to_read(site, page.name, lambda learner: learner.metric("mvt_impressions_total") == visitors)
        foreign = cpu_to_read(other, "other", lambda learner: learner.metric("mvt_foreign_records_total") == visitors)
    return [1e6 * seconds / records for seconds in (own, foreign)]


def main(visitors=500_000):
    with broker_address() as address:
        with installed(address, two_groups.EXPERIMENTS[0]) as site:
            print(f"Both groups' counts are exact after {two_groups.run(site, visitors):,} records and a kill.\n")
        print("| CPU µs a record | In its own group | In another |\n|---|---|---|")
        for title, page, count in (("48 layouts", PAGES["48 layouts"], 2 * visitors), ("shop", SHOP, visitors // 2)):
            print("| {} | {:.1f} | {:.1f} |".format(title, *costs(address, page, count)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
