"""The editor's form holds any experiment, and says beside which field it is wrong."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.console import editor
from stream.console.forms import Form, FormError
from stream.errors import InputError
from stream.experiment.file import Experiment

CONTROL = {"title": "plain", "image": "none"}
FULL = {
    "name": "checkout",
    "window": "30m",
    "grace": "5m",
    "share": 0.07,
    "control": CONTROL,
    "forbid": [{"title": "urgent", "image": "none"}],
    "slots": {"title": ["plain", "urgent"], "image": ["none", "a, b"]},
    "context": {"device": ["mobile", "desktop"], "basket": "number", "country": "text"},
    "goal": {"metric": "purchase", "value": True, "signals": ["add_to_cart"]},
    "guardrails": {"page_error": {"at_most": "+20%"}},
    "holdout": {"share": 0.05, "layout": CONTROL},
}
names = st.text(st.characters(exclude_categories=("Cc", "Cs")), min_size=1, max_size=6).filter(str.strip)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"holdout": {"share": 0.1}},
        {"holdout": {"share": 0.1, "layout": {"title": "urgent", "image": "a, b"}}},
        {"control": None},
        {"holdout": None, "model": {"interactions": False}, "attribution": "visitor"},
    ],
    ids=str,
)
def test_the_fields_hold_an_experiment_and_so_does_the_file(changes):
    experiment = Experiment.from_dict(FULL | changes)
    form = editor.form_of(experiment)
    assert form["mode"] == "" and editor.experiment_of(form) == experiment
    file = editor.switched(form)
    assert file["mode"] == "file" and editor.experiment_of(file) == experiment
    assert editor.switched(file).fields == form.fields


@settings(max_examples=60)
@given(st.dictionaries(names, st.lists(names, min_size=1, max_size=3, unique=True), min_size=1, max_size=3))
def test_no_name_is_changed_by_opening_the_editor(slots):
    experiment = Experiment(name="page", window="1m", slots=slots)
    sent = Form(
        (name, text.replace("\n", "\r\n")) for name, own in editor.form_of(experiment).fields.items() for text in own
    )
    assert editor.experiment_of(sent) == experiment


@pytest.mark.parametrize(
    ("name", "row", "typed", "field", "said"),
    [
        ("name", 0, "my page", "name", "letters, digits"),
        ("window", 0, "soon", "window", "not a duration"),
        ("share", 0, "nan", "share", "from 0 to 100"),
        ("holdout", 0, "100", "holdout", "below"),
        ("variants", 1, "none\r\nnone", "variants-1", "repeated"),
        ("slot", 1, "title", "slots", "a name of its own"),
        ("control", 0, "plan", "control-0", "did you mean 'plain'?"),
        ("control", 1, "", "slots", "'image' is missing"),
        ("values", 0, "", "values-0", "no names"),
        ("at_most", 0, "20", "guardrail-0", "with its sign"),
        ("signals", 0, "purchase", "signals", "not the goal's own"),
        ("toml", 0, "grace = 5m", "toml", "line 1"),
        ("toml", 0, 'grace = "x"', "toml", "not a duration"),
        ("toml", 0, 'window = "1m"', "toml", "a field of its own"),
    ],
)
def test_an_error_is_placed_beside_its_field(name, row, typed, field, said):
    form = editor.form_of(Experiment.from_dict(FULL))
    form.fields[name][row] = typed
    with pytest.raises(InputError) as raised:
        editor.experiment_of(form)
    problem = FormError.of(str(raised.value), editor.places(form))
    assert problem.field == field and said in problem.text
