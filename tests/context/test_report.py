"""The report with many keys, and with numbers and texts among them."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from stream.analysis import survey, tallies
from stream.analysis.analysis import analyse
from stream.analysis.audience import Audience
from stream.analysis.context_plan import plan_rules
from stream.analysis.design import Design
from stream.analysis.plan_rule import first_match
from stream.analysis.prepared import prepare
from stream.experiment.catalog import Catalog
from stream.experiment.features import Group
from stream.experiment.goal import Guardrail
from stream.experiment.readings import is_hash
from stream.experiment.shipping import MAX_CONTEXT_RULES, Range
from stream.report.page import write_page
from stream.report.terminal import print_report
from stream.simulate.worlds import page
from tests.support.many_keys import CASES, KEYS, Case, Site
from tests.support.tables import every_cell

BOLD = Case(lambda keys: 1.0 * (keys["number0"] >= 100) + 1.2 * (keys["text0"] == 1), ("number0", "text0"), lead=-0.4)
FEW = ("listed0", "number0", "text0", "number1")


@pytest.fixture(scope="module")
def site():
    return Site(BOLD, 0, 40_000, (2, 2))


def test_among_thirty_keys_it_finds_the_range_and_the_text_and_says_so(site, tmp_path, capsys):
    report = site.report()
    assert report.decision == "ship_by_context"
    rules = report.context_plan.rules
    assert sorted(rule.who for rule in rules) == ["everyone else", "number0 is 100 or more", "text0=t1"]
    assert {"number0": {"at_least": 100, "below": None}} in [rule["context"] for rule in msgspec.to_builtins(rules)]
    assert site.rate_of(rules) == pytest.approx(site.best_rate(), rel=0.002)
    gain = report.context_plan.gain
    assert gain.low < site.rate_of(rules) / site.rate_of(report.best) - 1 < gain.high
    assert {each.key for each in report.context_keys if each.matters} == set(BOLD.matter)
    assert all(check.ok for check in report.health)  # gaps in numbers are no fault
    print_report(report)
    write_page(report, tmp_path / "report.html")
    for text in (" ".join(capsys.readouterr().out.split()), (tmp_path / "report.html").read_text()):
        assert all(words in text for words in ("number0 is 100 or more", "text0 = t1", "the other 28 keys"))
        assert "base rate 0" not in text


def test_it_invents_no_context_and_no_winner_where_the_split_follows_a_key():
    site = Site(Case(lead=0), 0, 40_000, (2, 2))
    luck = np.random.default_rng(0).random(40_000)
    site.converted |= luck < 0.2 * (site.keys["number1"] > 50)  # those visitors see more of the second variant
    report = site.report()
    assert not report.layouts_differ and report.context_plan is None
    assert not any(each.matters for each in report.context_keys)


@pytest.mark.parametrize("most_visits", [None, 10**6, 15_000])
def test_keys_that_single_out_regulars_do_not_hide_that_they_repeat(most_visits, monkeypatch):
    site, keys = Site(Case(lead=0, loyal=True), 0, 20_000, (2,)), [key for key in KEYS if "number" in key]
    trials, catalog = site.trials(keys), site.catalog(keys)
    if most_visits:  # as a table is read
        monkeypatch.setattr(tallies, "MAX_VISITS", most_visits)
        trials = tallies.Tallies.of([trials], len(catalog.columns))
    assert analyse(site.experiment(keys), catalog, trials).dispersion > 4


def test_a_key_that_a_good_bandit_serves_by_is_not_shipped_away():
    site = Site(CASES["A threshold, steered"], 0, 60_000)
    report = site.report()
    assert report.decision != "ship" and report.expected_loss > 0.05


def test_a_large_page_has_room_for_a_range():
    site = Site(BOLD, 0, 3_000, (2, *[8] * 10))
    prepared = prepare(site.experiment(FEW), site.catalog(FEW), site.trials(FEW))
    design = Design.largest(prepared.catalog, 3_000, prepared.selection)
    assert Group.VARIANT_CONTEXT in design.groups and Group.PAIR in design.groups


def test_a_sample_of_pages_gives_the_same_plan_and_an_unspelled_text_its_hash(site, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 10_000)
    trials, experiment = site.trials(FEW), site.experiment(FEW)
    report = analyse(
        experiment, Catalog.of(experiment), lambda: (trials[at : at + 999] for at in range(0, 40_000, 999))
    )
    contexts = [rule.context for rule in report.context_plan.rules]
    assert report.impressions == 40_000 and len(contexts) == 3 and {"number0": Range(100)} in contexts
    assert any(is_hash(context.get("text0", "")) for context in contexts)


def test_a_guardrail_is_not_misled_by_a_key_that_the_split_follows(site):
    control = {"slot0": "v0", "slot1": "v0"}
    experiment = replace(site.experiment(FEW), control=control, guardrails={"error": Guardrail(at_most="+20%")})
    errors = np.random.default_rng(0).random(40_000) < np.where(site.keys["number1"] > 50, 0.6, 0.05)
    trials = replace(site.trials(FEW), metrics=errors.astype(np.uint32), observed=np.ones(40_000, np.uint32))
    report = analyse(experiment, Catalog.of(experiment), trials)
    (check,) = report.context_plan.guardrails
    assert (report.decision, check.status, report.ruled_out) == ("ship_by_context", "holds", [])
    assert abs(check.change.value) < 0.04


@pytest.mark.parametrize("count", [0, 1, 9, 300])
@pytest.mark.parametrize("sent", [True, False])
def test_few_trials_or_keys_that_are_never_sent_give_a_whole_report(count, sent):
    site = Site(Case(), 0, 300, (2, 2))
    keys, trials = list(KEYS)[:12], site.trials(list(KEYS)[:12])[:count]
    trials = trials if sent else replace(trials, codes=trials.codes[:, :2], readings=None)
    report = analyse(site.experiment(keys), site.catalog(keys), trials)
    assert (report.impressions, report.decision, report.context_plan) == (count, "keep_going", None)
    assert next(check.ok for check in report.health if check.check == "context") == (sent or count < 10)


def planned(experiment, means_of):
    contexts = every_cell(experiment)
    layouts = np.unique(contexts[:, :1], axis=0) * (np.arange(contexts.shape[1]) == 0)
    contexts = contexts[contexts[:, 0] == 1] * (np.arange(contexts.shape[1]) > 0).astype(np.uint16)
    means = means_of(contexts)
    audience = Audience(contexts, np.ones(len(contexts)))
    rules = plan_rules(Catalog.of(experiment), audience, layouts.astype(np.uint16), means)
    served = np.array([rule.layout[0] - 1 for rule in rules])[first_match(rules, contexts)]
    return rules, means[np.arange(len(means)), served].mean() / means.max(axis=1).mean()


def test_a_layout_that_wins_only_where_three_conditions_meet_gets_one_rule():
    experiment = replace(page(2), context={f"key{k}": ["a", "b", "c"] for k in range(5)})
    rules, share = planned(experiment, lambda c: np.c_[np.ones(len(c)), 0.3 * 1.7 ** (c[:, 2:5] == 2).sum(axis=1)])
    assert [rule.context.tolist() for rule in rules] == [[0, 0, 2, 2, 2, 0], [0] * 6] and share == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_gets_nearly_all_that_there_is_and_ends_with_the_best_layout(seed):
    rng, experiment = np.random.default_rng(seed), replace(page(5), context={"one": list("abcd"), "other": list("xyz")})
    tastes = rng.normal(0, 0.2, (2, 5, 5))
    means = []

    def means_of(contexts):
        means.append(np.exp(tastes[0, contexts[:, 1]] + tastes[1, contexts[:, 2]]))
        return means[0]

    rules, share = planned(experiment, means_of)
    assert share > 0.999 and len(rules) <= 12 and rules[-1].layout[0] - 1 == means[0].sum(axis=0).argmax()


def test_a_plan_keeps_to_the_limit_of_rules():
    experiment = replace(page(30), context={key: list(map(str, range(20))) for key in ("one", "other")})
    rules, share = planned(experiment, lambda _: 1 + np.eye(30)[np.random.default_rng(0).integers(30, size=400)])
    assert len(rules) == MAX_CONTEXT_RULES and share > (1 + MAX_CONTEXT_RULES / 400) / 2
