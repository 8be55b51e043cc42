"""The learner on Apache Kafka, beside its floor, Quix Streams, Kafka Streams and Flink, on the same records.

Arguments name the peers to run, as at the end of this file. With "none" there is only the floor.
"""

import subprocess
import sys
from pathlib import Path

from tests.bench.backlog import broker_address, fill, installed, side, timed
from tests.bench.pages import SHOP, SPEED_PAGES
from tests.support.broker import CACHE, classpath, jars

HERE = Path(__file__).parent
QUIX = "quixstreams==3.28.1"
FLINK, FLINK_KAFKA = "2.2.1", "5.0.0-2.2"
# Ample heap and the throughput collector, so that little time goes to garbage.
JAVA = ["java", "-Xms6g", "-Xmx6g", "-XX:+UseParallelGC"]
STREAMS = [("left", "RocksDB", 600_000), ("inner", "RocksDB", 600_000), ("inner", "memory", 100_000)]
IMPRESSIONS, WINDOWS = 3_000_000, 10


def quix_python():
    folder = CACHE / QUIX.replace("==", "-")
    if not (folder / "done").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", QUIX], check=True)
        (folder / "done").touch()
    return folder / "bin" / "python"


def flink_classpath():
    parts = [("org.apache.flink", f"flink-{part}", FLINK) for part in ("streaming-java", "clients", "connector-base")]
    return jars(f"flink-{FLINK}", [*parts, ("org.apache.flink", "flink-connector-kafka", FLINK_KAFKA)])


def java(site, page, libraries, name, *arguments, records):
    """Times so many records, after 300,000 that fill the first window and warm the compiler."""
    classes = site.folder / name
    sources = [HERE / "java" / f"{each}.java" for each in ("Event", name)]
    subprocess.run(["javac", "-nowarn", "-proc:none", "-cp", libraries, "-d", classes, *sources], check=True)
    options = ["-Dwarm=300000", f"-Drecords={records}", f"-DbyVisitor={page.attribution == 'visitor'}"]
    result = timed(site, [*JAVA, *options, "-cp", f"{classes}:{libraries}", name, *arguments])
    assert result["joined"] > 0.025 * result["records"], f"{name} joined too few of the 3% that convert: {result}"
    return result


def peers(site, page, chosen):
    if "flink" in chosen:
        yield "Flink", java(site, page, flink_classpath(), "FlinkJoin", records=2_000_000)
    for join, store, records in STREAMS:
        if f"{join}-{store}".lower() in chosen:
            folder = site.folder / f"{join} {store}"
            result = java(site, page, classpath("kafka-streams"), "StreamsJoin", folder, join, store, records=records)
            assert any(folder.glob("**/OPTIONS-*")) == (store == "RocksDB"), "it used another store"
            yield f"Kafka Streams, {join} join, {store}", result
    if "quix" in chosen:
        yield "Quix Streams", timed(site, [quix_python(), "-P", HERE / "learner_quix.py", "100000"])


def main(chosen):
    print("| Page | Side | CPU µs a record | Wall µs | Learner's speed beside it, CPU | Wall |\n" + "|---" * 6 + "|")
    with broker_address() as address:
        for name, page in SPEED_PAGES.items():
            with installed(address, [page]) as site:
                records = fill(site, [page], IMPRESSIONS, WINDOWS * page.window_ms, 2 if page is SHOP else 1)
                sides = {"learner": side(site, "product", records), "floor": side(site, "floor", records)}
                sides |= peers(site, page, chosen)
            for label, result in sides.items():
                ratios = [f"{result[clock] / sides['learner'][clock]:.2f}" for clock in ("cpu_us", "wall_us")]
                cells = [name, label, f"{result['cpu_us']:.2f}", f"{result['wall_us']:.2f}", *ratios]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["flink", "left-rocksdb", "inner-rocksdb", "inner-memory", "quix"])
