"""A mistake in the sources file is one line, with the place and the fix."""

import re
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.errors import InputError
from stream.ingest.file import SourcesFile
from stream.ingest.formats import Formats
from tests.support.shop_events import EXAMPLES

TOPIC = '[[conversions]]\ntopic = "t"\n'
RULE = TOPIC + 'fields = { visitor = "v", value = "x" }\n'

MISTAKES = {
    "": "has no rules; add one under [[conversions]]",
    "[[conversion]]": "'conversion' is not a kind of rule; did you mean 'conversions'?",
    "[conversions]": "conversions: start each rule with [[conversions]], in double brackets",
    "[[conversions]": "not valid TOML",
    "[[conversions]]": "conversions[1].topic: give the name of one Kafka topic",
    RULE + RULE + "wen = {}": "conversions[2].wen: is not a key of [[conversions]]; did you mean 'when'?",
    RULE + 'time = "ts"': "conversions[1].time: is not a key of [[conversions]]; move it into `fields`",
    RULE + 'format = "xml"': "conversions[1].format: 'xml' is not known; use one of 'json', 'avro'",
    RULE + RULE + 'format = "avro"': "conversions[2].format: is 'avro', but conversions[1] reads t as 'json'",
    RULE + 'when = "a == 1"': "conversions[1].when: must be a table",
    RULE + "when = { a = [] }": "conversions[1].when.a: must be text, a number",
    RULE + 'when = { a.b = 1, "a.b" = 2 }': "conversions[1].when.a.b: is given twice; keep one",
    RULE + "factor = 0": "conversions[1].factor: must be a number other than 0",
    RULE + "factor = nan": "conversions[1].factor: must be a number other than 0",
    RULE + 'time_unit = "seconds"': "conversions[1].time_unit: 'seconds' is not known; use one of 's', 'ms'",
    RULE + 'time_zone = "Berlin"': "conversions[1].time_zone: 'Berlin' is not known; write \"UTC\"",
    RULE + 'metric = ["a.b"]': "conversions[1].metric: give it once, as a name in quotes",
    RULE + 'constants = { id = "1" }': "conversions[1].constants.id: cannot be one fixed value",
    RULE + 'constants = { value = "$5" }': "conversions[1].constants.value: not a number",
    TOPIC
    + "[conversions.fields]\nfactor = -1": "fields.factor: is not a field of conversions; move it out of `fields`",
    TOPIC + "[fields]": "'fields' is not a kind of rule; give it in each rule",
    'topic = "t"\n' + RULE: "'topic' is not a kind of rule; give it in each rule",
    RULE * 201: "has 201 rules; keep to 200",
    TOPIC + 'fields = { visitor = "v" }\nfactor = -1': "conversions[1].factor: has nothing to multiply",
    TOPIC + 'fields = { time = "t" }': "conversions[1].fields: has no `visitor` or `impression`; add its path",
    TOPIC + 'fields = { vistor = "v" }': "fields.vistor: is not a field of conversions; did you mean 'visitor'?",
    TOPIC + "fields = { visitor = 7 }": "conversions[1].fields.visitor: must be a path in quotes",
    TOPIC + 'fields = { visitor = "users[0].id" }': "fields.visitor: 'users[0].id' is not a path; write keys with dots",
    TOPIC + f'fields = {{ visitor = "{"a." * 16}a" }}': "conversions[1].fields.visitor: a path may have 16 keys",
    '[[impressions]]\ntopic = "t"\nfields = { id = "i", layout = "l" }': "impressions[1].fields: has no `experiment`",
    '[[aliases]]\ntopic = "t"\nfields = { visitor = "v" }': "aliases[1].fields: has no `alias`",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_named(text, message, tmp_path):
    (path := tmp_path / "sources.toml").write_text(text)
    with pytest.raises(InputError) as refused:
        SourcesFile.load(path)
    assert re.fullmatch(f"{re.escape(str(path))}: .*{re.escape(message)}.*", str(refused.value))


KEYS = ["topic", "format", "when", "unless", "fields", "constants", "factor", "metric", "time_zone", "time_unit"]
NAMES = st.sampled_from(["visitor", "value", "layout", "a.b", "", "../x", "a\nb"])
TOML = st.recursive(
    NAMES | st.integers() | st.floats() | st.booleans() | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(KEYS), TOML)
def test_any_value_is_taken_or_refused_in_one_line(key, value):
    try:
        file = SourcesFile.from_dict({"conversions": [tomllib.loads(RULE)["conversions"][0] | {key: value}]})
    except InputError as error:
        assert re.fullmatch(r"conversions\[1\]\.\w+.*: .+", str(error))
    else:
        assert len(file.rules) == 1


def test_the_digest_changes_with_the_rules_and_not_with_their_spelling():
    def digest(text):
        return SourcesFile.from_dict(tomllib.loads(text)).digests["t"]

    assert digest(RULE) == digest('[[conversions]]\nfields = {value="x", visitor="v"}  # a note\ntopic = "t"')
    assert digest(RULE) != digest(RULE + "factor = 0.01")


def test_avro_says_what_it_lacks(monkeypatch):
    with pytest.raises(InputError, match="give its address with --schema-registry"):
        Formats({}).of("avro", (), ())
    monkeypatch.setitem(sys.modules, "stream.ingest.registered", None)
    with pytest.raises(InputError, match=re.escape("pip install 'mvt-stream[registry]'")):
        Formats({}).of("avro", (), ())


def test_the_manuals_files_load_and_its_first_is_the_shipped_one():
    page = (EXAMPLES.parents[1] / "docs" / "ingest.md").read_text()
    files = [SourcesFile.from_dict(tomllib.loads(text)) for text in re.findall(r"```toml\n(\[\[.*?)```", page, re.S)]
    assert files[0].digests == SourcesFile.load(EXAMPLES / "segment.toml").digests
