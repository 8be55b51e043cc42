"""An unusable record costs little. Work is counted in lines of Python here; `tests.bench.bad_records` times it."""

import difflib
import random

import numpy as np
import pytest

from stream import errors
from stream.errors import suggest
from tests.support.bad_records import floods, page_with_long_names
from tests.support.events import T0, experiment, impression, reader_of
from tests.support.work import lines_run

COUNT = 2_200


@pytest.mark.parametrize("names", [200, 1_000])
def test_no_flood_takes_work_that_grows_with_the_page_or_the_flood(names):
    page, append_ms = page_with_long_names(names), np.full(COUNT, T0)
    for (topic, kind), records in floods(page, COUNT).items():
        read = getattr(reader_of(page), topic)
        _, reading = read(records, append_ms)
        reasons = [error.reason for error in reading.rejected.values()]
        if kind.startswith(("good", "foreign")):
            assert (reasons, reading.foreign) == ([], 0 if kind == "good" else COUNT)
        else:
            assert reasons == [kind.partition(",")[0]] * COUNT
        assert lines_run(lambda: read(records, append_ms)) < 160 * COUNT, (topic, kind)  # noqa: B023


def test_the_first_and_the_last_wrong_names_of_a_flood_get_a_suggestion():
    page = page_with_long_names(200)
    titles = page.slots["title"]
    wrong = [f"{titles[n % 200][:70]}{n}{titles[n % 200][70:]}" for n in range(COUNT)]
    records = [impression(n, layout={"title": name, "image": "none"}) for n, name in enumerate(wrong)]
    rejected = reader_of(page).impressions(records, None)[1].rejected
    suggested = [n for n, error in sorted(rejected.items()) if "did you mean" in str(error)]
    assert suggested == [0, 1, 2, COUNT - 3, COUNT - 2, COUNT - 1]
    assert all(str(rejected[n]).endswith(f"did you mean {titles[n % 200]!r}?") for n in suggested)


def test_a_common_foreign_experiment_moves_to_the_quick_decoder_amid_names_that_never_repeat():
    reader = reader_of(experiment())
    common = [impression(n, T0 + n, experiment="other") for n in range(1000)]
    slow = lines_run(lambda: reader.impressions(common, None))
    reader.impressions([impression(n, experiment=f"once-{n}") for n in range(COUNT)], None)
    _, reading = reader.impressions(common, None)
    assert (reading.foreign, reading.time_ms.tolist()) == (1000, list(range(T0, T0 + 1000)))
    assert lines_run(lambda: reader.impressions(common, None)) < slow / 3


def test_a_suggestion_compares_few_names_and_finds_the_one_that_was_mistyped():
    rng, names = random.Random(0), page_with_long_names(1_000).slots["title"]
    for name in rng.sample(names, 50):
        place = rng.choice([*range(20), *range(30, 80)])
        assert suggest(name[:place] + "#" + name[place + 1 :], names) == f"did you mean {name!r}?"
    assert lines_run(lambda: suggest("Free delivery " * 100_000, names)) < 10_000
    assert suggest("zzz", ["plain", "urgent"]) == "use one of 'plain', 'urgent'"
    assert suggest("", []) == "none is declared"


def test_similarity_is_the_share_in_the_longest_common_subsequence():
    assert errors._similarity("abcde", "axcye") == pytest.approx(0.6)
    rng = random.Random(0)
    for _ in range(200):
        first, second = ("".join(rng.choices("abc", k=rng.randrange(1, 12))) for _ in range(2))
        assert difflib.SequenceMatcher(None, first, second).ratio() <= errors._similarity(first, second) <= 1
