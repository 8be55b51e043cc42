import json

import numpy as np
import pytest
from scipy.stats import ttest_ind
from statsmodels.stats.proportion import power_proportions_2indep
from typer.testing import CliRunner

from stream.cli import app
from stream.errors import InputError
from stream.simulate.planning import visitors_per_layout

PAGE = """name = "page"
window = "12h"
forbid = [{ title = "b", image = "z" }]
[slots]
title = ["a", "b"]
image = ["x", "y", "z"]
button = ["red", "blue"]
[context]
device = ["mobile", "desktop"]
"""
SHOP = """name = "shop"
window = "12h"
control = { title = "a", image = "x" }
slots = { title = ["a", "b"], image = ["x", "y"] }
goal = { metric = "purchase", value = true, signals = ["cart", "checkout"] }
guardrails = { error = { at_most = "+20%" }, purchase = { at_least = "-50%" } }
"""
PLAN = {"experiment": "page.toml", "daily-visitors": 1000, "base-rate": "10%", "effect": 0.3, "seeds": 5}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.toml").write_text(PAGE)
    (tmp_path / "one.toml").write_text('name = "one"\nwindow = "1h"\n[slots]\ntitle = ["a"]')
    (tmp_path / "shop.toml").write_text(SHOP)
    return tmp_path


def simulate(options, *flags):
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return CliRunner().invoke(app, ["simulate", *given, *flags], catch_exceptions=False).stdout


def test_the_comparison_gives_every_policy_and_its_plots(folder):
    result = json.loads(simulate({"visitors": 3000, "seeds": 1}, "--json"))
    regret = {name: figure["mean"] for name, figure in result["regret"].items()}
    assert list(regret) == ["adaptive", "MVT1", "MVT2", "MVT2c", "per layout", "per slot", "random"]
    assert regret["MVT2"] < regret["per layout"] < regret["random"]
    with_context = {name: line[-1]["mean"] for name, line in result["sweeps"]["context"]["lines"].items()}
    assert with_context["MVT2c"] < with_context["MVT2"]
    found = [point["mean"] for point in result["climbing"]["lines"]["8 rounds"]]
    assert found == sorted(found)
    assert found[0] < 0.7 < 0.95 < found[-1]
    assert [path.read_bytes()[:4] for path in (folder / "simulation").iterdir()] == [b"\x89PNG"] * 3


def test_a_plan_beats_the_full_factorial_test_and_counts_the_window(folder):
    plan = json.loads(simulate(PLAN, "--json"))
    assert plan["layouts"] == 10
    assert plan["ab_test_days"] == pytest.approx(10 * visitors_per_layout(0.1, 0.3) / 1000 + 0.5, rel=0.001)
    assert plan["days"] == pytest.approx(plan["visitors"] / 1000 + 0.5)
    assert 0.5 < plan["days"] < plan["ab_test_days"] < plan["ab_test_corrected_days"]
    assert (folder / "simulation" / "plan.png").exists()


def test_a_tiny_effect_is_simulated_larger_and_says_so():
    text = simulate(PLAN | {"effect": "0.5%", "seeds": 2})
    assert "Full-factorial A/B test" in text
    assert "the result scaled" in text


@pytest.mark.parametrize(("base", "effect"), [(0.002, 0.2), (0.03, 0.05), (0.5, 0.1)])
def test_the_ab_tests_size_has_the_power_it_claims(base, effect):
    power = power_proportions_2indep(base * effect, base, visitors_per_layout(base, effect)).power
    assert power == pytest.approx(0.8, abs=0.001)


def test_the_ab_test_of_values_has_the_power_it_claims():
    rng, gain, tests = np.random.default_rng(0), 1.4**0.5, 600
    shape = tests, round(visitors_per_layout(0.2, 0.4, spread=1.5))
    control, lifted = ((rng.random(shape) < 0.2 * k) * rng.gamma(1.5**-2, k, shape) for k in (1, gain))
    power = np.mean(ttest_ind(control, lifted, axis=1, equal_var=False).pvalue < 0.05)
    assert power == pytest.approx(0.8, abs=0.05)


def test_a_plan_for_value_allows_for_the_spread_of_orders():
    shop = PLAN | {"experiment": "shop.toml", "seeds": 3, "effect": 0.5}
    plan = json.loads(simulate(shop | {"order-spread": 2, "signal-rate": "40%"}, "--json"))
    assert (plan["order_spread"], plan["signal_rate"]) == (2, 0.4)
    assert plan["ab_test_visitors"] == pytest.approx(4 * visitors_per_layout(0.1, 0.5, spread=2), abs=4)
    assert plan["ab_test_visitors"] > 5 * 4 * visitors_per_layout(0.1, 0.5)
    assert plan["days"] < plan["ab_test_days"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"base-rate": 3}, "--base-rate"),
        ({"base-rate": "nan"}, "--base-rate"),
        ({"effect": "lots"}, "--effect"),
        ({"effect": 0}, "--effect"),
        ({"effect": 10}, "--effect"),
        ({"daily-visitors": 0}, "--daily-visitors"),
        ({"daily-visitors": None}, "--daily-visitors"),
        ({"experiment": None}, "--experiment"),
        ({"experiment": "one.toml"}, "only one layout"),
        ({"order-spread": 1}, "--order-spread: this goal has no value"),
        ({"signal-rate": "30%"}, "--signal-rate: this goal has no signals"),
        ({"experiment": "shop.toml", "order-spread": "nan"}, "--order-spread"),
        ({"experiment": "shop.toml", "signal-rate": "5%"}, "--signal-rate: must be above the base rate"),
        ({"out": "page.toml"}, "--out"),
    ],
)
def test_bad_options_are_named(change, named):
    with pytest.raises(InputError, match=named):
        simulate(PLAN | change)
