import pytest

from stream import Experiment, InputError, Learner
from stream.experiment.durations import DAY_MS, format_duration, parse_duration

GOOD = """name = "checkout"
window = "30m"
forbid = [{ title = "urgent", image = "none" }]
[slots]
title = ["plain", "urgent"]
image = ["none", "product"]
[context]
device = ["mobile", "desktop"]
[model]
preset = "paper"
[holdout]
share = 0.05
layout = { title = "plain", image = "none" }
"""


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "page.toml"
    path.write_bytes(text.encode(encoding))
    return Experiment.load(path)


def test_a_file_saved_on_windows_is_the_same_experiment(tmp_path):
    clean = load(tmp_path, GOOD)
    assert (clean.window_ms, clean.grace_ms, clean.attribution) == (1_800_000, 60_000, "impression")
    assert load(tmp_path, GOOD.replace("\n", "\r\n"), "utf-8-sig") == clean


@pytest.mark.parametrize("window", ["90m", "1.5h", "1h30m", "1H 30 min", "90 minutes", "5400s", "5400000ms"])
def test_durations_as_people_write_them(tmp_path, window):
    assert load(tmp_path, GOOD.replace("30m", window)).window_ms == 5_400_000


@pytest.mark.parametrize(
    ("ms", "text"), [(0, "0ms"), (999.7, "1000ms"), (5_400_000, "1.5h"), (1_234 * DAY_MS, "1230d")]
)
def test_a_duration_is_written_as_it_could_be_typed(ms, text):
    assert format_duration(ms) == text
    assert parse_duration(text) == pytest.approx(ms, rel=0.005)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("window =", "windw =", "'windw': unknown key; did you mean 'window'?"),
        ("preset", "prest", "model: 'prest' is an unknown key; did you mean 'preset'?"),
        ('"paper"', '"papr"', "model.preset: 'papr' is unknown; did you mean 'paper'?"),
        ('"urgent"]', '"plain"]', "slots.title: 'plain' is repeated; remove the copy"),
        ('["none", "product"]', "[]", "slots.image: has no names; list 1 to"),
        ('["none", "product"]', "[1, 2]", "'image' must be a list of quoted names"),
        ('"30m"', '"30"', "window: '30' is not a duration; write"),
        ('"30m"', '"-30m"', "window: '-30m' is not a duration"),
        ('"30m"', "30", "window: must be a quoted duration"),
        ('"30m"', '"0s"', "window: must be longer than zero"),
        ('window = "30m"', "", "window: missing"),
        ("window =", "min_duration = 7\nwindow =", "min_duration: must be a quoted duration"),
        ("window =", 'min_duration = ""\nwindow =', "min_duration: '' is not a duration"),
        ("window =", 'min_duration = "91d"\nwindow =', "min_duration: must be at most 90d"),
        ("[context]", 'grace = "5s"\n[context]', "slots.grace: belongs at the top of the file"),
        ("device", "title", "context.title: a slot has the same name"),
        ('title = "urgent"', 'title = "Urgent"', "forbid[0].title: 'Urgent' is not a variant; did you mean 'urgent'?"),
        ('title = "plain"', 'title = "urgent"', "holdout.layout: a forbid rule bans this layout"),
        ("0.05", "5", "holdout.share: must be at least 0 and below 1; write 5% as 0.05"),
        ("checkout", "a/b", "name: 'a/b' must be"),
        ("[slots]", "[slots", "not valid TOML"),
        (
            "[context]",
            "".join(f"s{n} = {list('abcdefghijklmnopqrst')}\n" for n in range(30)) + "[context]",
            "interactions = false",
        ),
    ],
)
def test_a_mistake_gives_one_line_with_the_place_and_the_fix(tmp_path, old, new, message):
    with pytest.raises(InputError) as raised:
        load(tmp_path, GOOD.replace(old, new))
    assert message in str(raised.value)
    assert str(raised.value).startswith(str(tmp_path))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("preset", ["paper", "adaptive"])
def test_the_largest_model_allowed_fits_in_one_kafka_record(preset):
    slots = {f"slot{n}": [f"{k:0150}" for k in range(22)] for n in range(21)}
    with pytest.raises(InputError, match="102,103 weights"):
        Experiment(name="big", window="1h", slots=slots)
    slots["slot0"] = slots["slot0"][:17]
    experiment = Experiment.from_dict({"name": "big", "window": "1h", "slots": slots, "model": {"preset": preset}})
    assert len(Learner(experiment).snapshot().to_bytes()) < 1_000_000
