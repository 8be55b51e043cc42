"""How the learner's cost grows with open impressions, partitions and experiments; its memory; a restart."""

import sys

from msgspec.structs import replace

from tests.bench.backlog import broker_address, fill, installed, side
from tests.bench.pages import PAGES

PAGE = replace(PAGES["48 layouts"], window="1h")
VISITORS = 3_000_000


CASES = {
    "1M open, 6 partitions, 1 experiment": {},
    "60 partitions": {"partitions": 60},
    "100 experiments": {"experiments": 100},
    "visitor attribution, 3 views each": {"page": replace(PAGE, attribution="visitor"), "reloads": 3},
    "10M open, 2.2 windows in": {"visitors": 21_500_000, "windows": 2.2, "restart": True},
}
# A day's window, so that the time that filling takes is a small part of it. It needs 15 GB of disk.
ON_REQUEST = {
    "100M open": {"page": replace(PAGE, window="24h"), "visitors": 105_000_000, "windows": 1.05, "restart": True}
}


def run(address, visitors=VISITORS, windows=3.0, partitions=6, experiments=1, reloads=1, page=PAGE, restart=False):
    pages = [replace(page, name=f"page{number}") for number in range(experiments)]
    with installed(address, pages, partitions) as site:
        compressed = {"compression.type": "lz4"} if visitors > 50_000_000 else {}
        records = fill(site, pages, visitors, int(windows * page.window_ms), reloads, **compressed)
        result = side(site, "product", records)
        return result | {"restart": side(site, "product", records)["restored"]} if restart else result


def main(words):
    """With words, it runs the cases that have one of them in their name."""
    named = {name: case for name, case in (CASES | ON_REQUEST).items() if any(word in name for word in words)}
    print("| Case | CPU µs a record | Wall µs | Most open | Peak MB over idle | Bytes for each | Restart, s |")
    print("|---" * 7 + "|")
    with broker_address() as address:
        for name, case in (named if words else CASES).items():
            result = run(address, **case)
            grown = result["peak_bytes"] - result["idle_bytes"]
            cells = [name, f"{result['cpu_us']:.2f}", f"{result['wall_us']:.2f}", f"{result['open']:,}"]
            cells += [f"{grown / 1e6:.0f}", f"{grown / result['open']:.0f}"]
            cells.append(f"{result['restart']:.1f}" if "restart" in result else "")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
