"""Each alert fires when it should and no other does, by `promtool test rules` on seeded, random traffic."""

import json
import subprocess
from dataclasses import dataclass, field

import numpy as np
import pytest
import yaml

from tests.support.stack import DEPLOY, need

RULES = [DEPLOY / "prometheus" / name for name in ("recording.yml", "alerts.yml")]
EVERY_RULE = [rule for path in RULES for group in yaml.safe_load(path.read_text())["groups"] for rule in group["rules"]]
HOUR, DAY = 60, 1440  # times are in minutes


def at(minute, before, after):
    return lambda now: np.where(now < minute, before, after)


def during(start, end, inside, outside):
    return lambda now: np.where((start <= now) & (now < end), inside, outside)


@dataclass
class Story:
    """A site over time. Each field from `impressions` on is a number, or a function of the minute."""

    fires: dict[str, int] = field(default_factory=dict)  # the alerts that fire, and by when
    fault: int = 30  # nothing fires before this
    minutes: int = 90
    step: int = 1
    window: int = 5
    copies: int = 1  # how often each visitor comes, and does the same
    impressions: object = 6000  # a minute
    rate: object = 0.05
    holdout_rate: object = None
    share: object = 0.05
    target: object = 0.05
    dead: object = 0
    late: object = 0
    late_conversions: object = 0
    others_converted: object = 0
    gaps: object = 0
    floods: object = 0
    set_aside: object = 0
    withdrawn: object = 0
    demoted: object = 0
    page_ratio: object = 1
    health: object = 0
    blocked: object = 0
    trim_failures: object = 0
    unknown: object = 0  # 1 while trials settle as unknown
    unconfirmed: object = 0
    leader: object = 0  # which of two learners; -1 for neither
    delay: object = 1
    source_delay: object = 1
    unusable: object = 0  # of ingest's records
    lag: object = 40
    age: object = 25
    worker: object = 1
    hears_commands: object = 1
    invalid_tokens: object = 0

    def series(self):
        now, rng = np.arange(0, self.minutes + 1, self.step), np.random.default_rng(7)

        def value(given):
            return np.broadcast_to(given(now) if callable(given) else given, now.shape)

        def total(given):
            return rng.poisson(value(given) * self.step).cumsum()

        def settled(counts):
            return np.pad(counts * self.copies, (self.window // self.step, 0))[: len(now)].cumsum()

        visitors = rng.poisson(value(self.impressions) * self.step / self.copies)
        shown = {"holdout": rng.binomial(visitors, value(self.share))}
        shown["bandit"] = visitors - shown["holdout"]
        rates = {"bandit": self.rate, "holdout": self.holdout_rate or self.rate}
        won = {arm: rng.binomial(shown[arm], value(rates[arm])) for arm in shown}
        lost = {arm: shown[arm] - won[arm] for arm in shown}
        outcomes = {"converted": won, "unconverted": {arm: lost[arm] * (1 - value(self.unknown)) for arm in shown}}
        opened = visitors.cumsum() * self.copies
        of_leader = {
            'impressions_total{experiment="x",fate="opened",': opened,
            'impressions_total{experiment="x",fate="late",': total(self.late),
            'converted_trials_total{experiment="x",': settled(sum(won.values())),  # each as late as it can be
            'converted_trials_total{experiment="other",': total(self.others_converted),
            'conversions_total{fate="matched",': sum(won.values()).cumsum(),
            'conversions_total{fate="late",': total(self.late_conversions),
            'dead_letters_total{reason="not_json",': total(self.dead),
            'gaps_total{source="conversions",': value(self.gaps),
            'gaps_total{source="flood",': total(self.floods),
            'set_aside{experiment="x",what="model",': value(self.set_aside),
            'variant_withdrawn{experiment="x",slot="s",variant="v",metric="m",': value(self.withdrawn),
            'variant_demoted{experiment="x",slot="s",variant="v",': value(self.demoted),
            'page_conversion_ratio{experiment="x",': value(self.page_ratio),
            'health_level{experiment="x",check="traffic",': value(self.health),
            "commands_blocked{": value(self.blocked),
            "journal_trim_failures_total{": total(self.trim_failures),
            'outcomes_total{experiment="x",outcome="unknown",': settled(visitors * value(self.unknown)),
            'holdout_target_ratio{experiment="x",': value(self.target),
            'lag_records{topic="impressions",': value(self.lag),
            "watermark_delay_seconds{": np.maximum(value(self.delay), value(self.source_delay)),
            'source_delay_seconds{source="shop",': np.maximum(value(self.delay), value(self.source_delay)),
            'source_holding{source="shop",': (value(self.source_delay) > value(self.delay) + 5).astype(int),
        }
        for outcome, arms in outcomes.items():
            of_leader[f'outcomes_total{{experiment="x",outcome="{outcome}",'] = settled(sum(arms.values()))
            for arm, counts in arms.items():
                of_leader[f'arm_outcomes_total{{experiment="x",outcome="{outcome}",arm="{arm}",'] = settled(counts)
        of_worker = {
            "worker_ready{": value(1),
            "worker_connected{": value(1),
            "worker_hears_commands{": value(self.hears_commands),
            'tokens_total{experiment="x",status="kept",': opened,
            'tokens_total{experiment="x",status="invalid",': total(self.invalid_tokens),
            'snapshot_age_seconds{experiment="x",': value(self.age),
            'events_sent_total{result="acknowledged",': opened,
            'events_sent_total{result="unconfirmed",': total(self.unconfirmed),
        }
        for fate, counts in (("relayed", opened), ("rejected", total(self.unusable))):
            yield _series(f'ingest_records_total{{source="shop",fate="{fate}",', "ingest", counts, value(True))
        for learner in (0, 1):
            leads = value(self.leader) == learner
            yield _series("learner_leader{", learner, leads.astype(int), value(True))
            yield from (_series(name, learner, values, leads) for name, values in of_leader.items() if leads.any())
        yield from (_series(name, "worker", values, value(self.worker)) for name, values in of_worker.items())


def _series(name, instance, values, present):
    text = " ".join(str(value) if there else "stale" for value, there in zip(values, present, strict=True))
    return {"series": f'mvt_{name}instance="{instance}"}}', "values": text}


def growing(start, slope=60):
    return lambda now: 1 + slope * np.maximum(0, now - start)


def over_days(days, **fields):
    return Story(minutes=days * DAY, step=HOUR, window=HOUR, **fields)


STORIES = {
    "a busy site": Story(impressions=600_000, dead=10, late=100, late_conversions=10, lag=20_000, unconfirmed=1),
    "an idle site": Story(impressions=0, lag=0),
    "a quiet site": over_days(10, impressions=0.3),
    "a site with no workers": Story(worker=0),
    "one bad record on a quiet site": Story(impressions=0.2, dead=0.01, late=0.01),
    "a failover": Story(
        leader=lambda now: np.select([now < 30, now < 32, now < 60], [0, -1, 1], 0),
        delay=during(32, 34, 150, 1),
        age=during(31, 33, 200, 25),
        dead=at(10, 3, 0),
        gaps=2,
    ),
    "traffic that stops": Story(impressions=at(30, 6000, 0), window=30),
    "a burst whose conversions trail it": Story(impressions=during(5, 40, 0, 6000), window=30, minutes=120),
    "rare conversions": Story(impressions=200, rate=0.0002, minutes=40),
    "visitors who come five times": over_days(10, impressions=2, copies=5),
    "a share that is a little off, at scale": Story(impressions=600_000, share=0.052),
    "a share that was edited": Story(share=at(10, 0.05, 0.3), target=at(10, 0.05, 0.3), window=30, minutes=120),
    "a shipped layout": Story(share=at(10, 0.05, 0), target=at(10, 0.05, 0)),
    "a holdout added as a sale began": Story(
        share=at(30, 0, 0.1), target=at(30, 0, 0.1), rate=at(30, 0.05, 0.1), minutes=120
    ),
    "a lucky, small holdout": Story(impressions=10, holdout_rate=0.15, minutes=120),
    "a bandit that wins": Story(holdout_rate=0.03),
    "only standbys": Story({"MvtLearnerDown": 35}, leader=at(30, 0, -1)),
    "a stuck watermark": Story({"MvtWatermarkStuck": 42}, delay=growing(30)),
    "a stuck watermark on an idle site": Story({"MvtWatermarkStuck": 42}, delay=growing(30), impressions=0, lag=0),
    "a learner that falls behind": Story({"MvtLearnerLagging": 50}, delay=growing(30, 20), lag=growing(30, 1000)),
    "ingest that restarts, and has a few bad records": Story(source_delay=during(30, 33, 150, 1), unusable=1),
    "ingest that is down": Story({"MvtSourceBehind": 42}, source_delay=growing(30)),
    "ingest that falls behind": Story({"MvtSourceBehind": 52}, source_delay=growing(30, 20)),
    "a shop that renamed a field": Story({"MvtIngestDeadLetters": 40}, unusable=at(30, 0, 300)),
    "a stale snapshot": Story({"MvtSnapshotStale": 38}, age=growing(30)),
    "workers that have gone": Story({"MvtWorkersDown": 34}, worker=at(30, 1, 0)),
    "a worker that lacks an ACL": Story({"MvtWorkerCannotReadCommands": 36}, hears_commands=at(30, 1, 0), minutes=40),
    "tokens passed for the wrong visitor": Story({"MvtTokensInvalid": 75}, invalid_tokens=at(30, 60, 12_000)),
    "unconfirmed events": Story({"MvtEventsUnconfirmed": 50}, unconfirmed=at(30, 0, 1000)),
    "other systems' conversions and a few refused trims": Story(floods=0.1, trim_failures=during(30, 35, 6, 0)),
    "a model that failed": Story({"MvtSetAside": 32}, set_aside=at(30, 0, 1)),
    "a variant that was withdrawn": Story({"MvtVariantWithdrawn": 31}, withdrawn=at(30, 0, 1)),
    "a variant that was demoted": Story({"MvtVariantDemoted": 31}, demoted=at(30, 0, 1)),
    "a fall in every layout": Story({"MvtConversionsFell": 31}, page_ratio=at(30, 1, 0.3)),
    "a small fall in every layout": Story({}, page_ratio=at(30, 1, 0.7)),
    "a withdrawn variant through a failover": Story(
        {"MvtVariantWithdrawn": 41},
        withdrawn=at(30, 0, 1),
        leader=lambda now: np.select([now < 40, now < 42], [0, -1], 1),
    ),
    "a doubt about the data, and then a fault": Story({"MvtVerdictWithheld": 36}, health=at(30, 2, 3)),
    "a command from a newer release": Story({"MvtCommandsBlocked": 37}, blocked=at(30, 0, 1)),
    "a journal that cannot be trimmed": Story({"MvtJournalNotTrimmed": 65}, trim_failures=at(30, 0, 6)),
    "a gap": Story({"MvtRecordsLost": 32}, gaps=at(30, 0, 1)),
    "dead letters on a busy site": Story({"MvtDeadLettersRising": 40}, dead=at(30, 0, 300)),
    "nothing but dead letters": Story({"MvtDeadLettersRising": 60}, impressions=0, dead=at(30, 0, 0.5)),
    "late impressions": Story({"MvtLateEventsRising": 45}, late=at(30, 0, 600)),
    "late conversions": Story({"MvtLateEventsRising": 45}, late_conversions=at(30, 0, 30)),
    "conversions that stop on a busy site": Story(
        {"MvtConversionsStopped": 57}, rate=at(30, 0.05, 0), unknown=at(32, 0, 1)
    ),
    "conversions that stop on a quiet site": over_days(
        12,
        fires={"MvtConversionsStopped": 10 * DAY, "MvtExperimentNotConverting": 10 * DAY},
        fault=6 * DAY,
        impressions=0.3,
        rate=at(6 * DAY, 0.05, 0),
    ),
    "one experiment of several that stops converting": over_days(
        2,
        fires={"MvtExperimentNotConverting": 31 * HOUR},
        fault=DAY,
        rate=at(DAY, 0.05, 0),
        unknown=at(DAY, 0, 1),
        others_converted=10,
    ),
    "conversions that were never wired up": Story({"MvtExperimentNotConverting": 65}, rate=0, impressions=200),
    "half the holdout, on a busy site": Story({"MvtHoldoutShareOff": 45}, share=0.025),
    "twice the holdout": Story({"MvtHoldoutShareOff": 45}, share=0.1),
    "no holdout, on a quiet site": over_days(8, fires={"MvtHoldoutShareOff": 5 * DAY}, impressions=0.3, share=0),
    "a bandit that loses on a busy site": Story({"MvtBanditWorseThanHoldout": 90}, holdout_rate=0.08),
    "a bandit that loses on a quiet site": over_days(
        8, fires={"MvtBanditWorseThanHoldout": 7 * DAY}, impressions=2, holdout_rate=0.12
    ),
}


def expect(expression, minute, alerts):
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
    return {"expr": f"group by (alertname) ({expression})", "eval_time": f"{minute}m", "exp_samples": samples}


@pytest.mark.parametrize("story", STORIES.values(), ids=STORIES)
def test_alerts(story, tmp_path):
    rules, step = tmp_path / "rules.yml", f"{story.step}m"
    # One group, so that a long step does not leave recorded series stale before they are read.
    rules.write_text(json.dumps({"groups": [{"name": "all", "rules": EVERY_RULE}]}))
    ever = 'max_over_time(ALERTS{alertstate="firing"}[30d])'
    checks = [expect(ever, story.fault - 1, []), expect(ever, story.minutes, story.fires)]
    for name, minute in story.fires.items():
        checks.append(expect(f'ALERTS{{alertstate="firing",alertname="{name}"}}', minute, [name]))
    test = {"interval": step, "input_series": list(story.series()), "promql_expr_test": checks}
    file = tmp_path / "test.yml"
    file.write_text(json.dumps({"rule_files": [str(rules)], "evaluation_interval": step, "tests": [test]}))
    done = subprocess.run([need("promtool"), "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_story_and_advice():
    alerts = {rule["alert"] for group in yaml.safe_load(RULES[1].read_text())["groups"] for rule in group["rules"]}
    assert alerts == {name for story in STORIES.values() for name in story.fires}
    page = (DEPLOY.parent / "docs" / "monitoring.md").read_text().splitlines()
    assert alerts == {line.removeprefix("### ") for line in page if line.startswith("### Mvt")}
