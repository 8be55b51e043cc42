"""Reading impressions with ten context keys into the join's arrays, beside only decoding them."""

import gc
import time

import msgspec
import numpy as np
from msgspec.structs import replace

from tests.bench.backlog import events
from tests.bench.pages import PAGES, SHOP
from tests.support.events import T0, reader_of

BATCH, COUNT = 10_000, 300_000
LISTED = replace(PAGES["48 layouts"], context={f"key{key}": [f"value{n}" for n in range(5)] for key in range(10)})


def plain_decoder(page):
    """Into Structs, with no check of a name."""

    def struct(fields):
        return msgspec.defstruct("Part", list(fields), gc=False)

    layout = struct((slot, str) for slot in page.slots)
    context = struct((key, float if kind == "number" else str) for key, kind in page.context.items())
    fields = [("id", str), ("experiment", str), ("time", int), ("visitor", str), ("layout", layout)]
    return msgspec.json.Decoder(struct([*fields, ("context", context), ("arm", str, ""), ("snapshot", int, 0)])).decode


def main():
    gc.disable()
    print("| Keys | Reading, CPU µs | Decoding | Ratio |\n|---|---|---|---|")
    for name, page in {"ten listed": LISTED, "the shop's ten, of three kinds": SHOP}.items():
        reader, decode, times = reader_of(page), plain_decoder(page), []
        for shown, _ in events([page], COUNT, T0, T0 + COUNT, np.random.default_rng(0)):
            for first in range(0, len(shown), BATCH):
                records, started = [record for _, record in shown[first : first + BATCH]], time.process_time()
                assert len(reader.impressions(records, None)[0].key) == BATCH
                read = time.process_time()
                list(map(decode, records))
                times.append([read - started, time.process_time() - read])
        reading, decoding = np.mean(times[1:], axis=0) / BATCH * 1e6  # the first batch loads kernels
        print(f"| {name} | {reading:.2f} | {decoding:.2f} | {reading / decoding:.2f} |")


if __name__ == "__main__":
    main()
