"""Every Prometheus metric. No label takes its values from traffic."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    help: str


ALL: list[Metric] = []


def _metric(name: str, kind: Literal["counter", "gauge", "histogram"], labels: str, help: str) -> Metric:
    ALL.append(Metric(f"mvt_{name}", kind, tuple(labels.split()), help))
    return ALL[-1]


# The worker
DECISIONS = _metric("decisions_total", "counter", "experiment arm", "Decisions made.")
VARIANT_DECISIONS = _metric(
    "variant_decisions_total", "counter", "experiment slot variant", "Decisions that chose a variant."
)
TOKENS = _metric("tokens_total", "counter", "experiment status", "Tokens passed: kept, replaced, overruled or invalid.")
REQUESTS = _metric("http_requests_total", "counter", "route status", "HTTP requests answered.")
REQUEST_SECONDS = _metric(
    "http_request_duration_seconds", "histogram", "route", "Time from a request's headers to its reply."
)
EVENTS_SENT = _metric(
    "events_sent_total", "counter", "kind result", "Events sent to Kafka, acknowledged in time or unconfirmed."
)
SNAPSHOTS_SKIPPED = _metric(
    "snapshots_skipped_total", "counter", "reason", "Snapshots passed over, as unreadable or older."
)
SNAPSHOT_AGE = _metric("snapshot_age_seconds", "gauge", "experiment", "Time since the served snapshot was published.")
SNAPSHOT_SEQUENCE = _metric("snapshot_sequence", "gauge", "experiment", "The served snapshot's sequence number.")
WORKER_READY = _metric("worker_ready", "gauge", "", "1 once the worker has read the snapshot topic to its end.")
WORKER_CONNECTED = _metric("worker_connected", "gauge", "", "1 while Kafka answers the worker.")
WORKER_HEARS_COMMANDS = _metric("worker_hears_commands", "gauge", "", "1 while the worker can read the commands topic.")

# Ingest
INGEST_RECORDS = _metric(
    "ingest_records_total", "counter", "source fate", "Records read: relayed, unmatched, old or rejected."
)
INGEST_EVENTS = _metric("ingest_events_total", "counter", "source rule", "Events that a rule made.")
INGEST_LAG = _metric("ingest_lag_records", "gauge", "source", "Unread records in this instance's partitions.")
INGEST_FAULTS = _metric("ingest_faults_total", "counter", "", "Times that a fault sent ingest back to its offsets.")
INGEST_WAITING = _metric("ingest_waiting_for_registry", "gauge", "", "1 while a record waits for Schema Registry.")

# The learner. A standby has only the first two.
LEADER = _metric("learner_leader", "gauge", "", "1 while this learner leads its group.")
FAULTS = _metric("learner_faults_total", "counter", "", "Times that a fault sent the learner back to its checkpoint.")
LEARNER_CONNECTED = _metric("learner_connected", "gauge", "", "1 while Kafka says where the input topics end.")
IMPRESSIONS = _metric(
    "impressions_total", "counter", "experiment fate", "Impressions: opened, duplicate, late, off or forced."
)
CONVERSIONS = _metric(
    "conversions_total", "counter", "fate", "Conversions: matched, unmatched, late, duplicate or unheeded."
)
ALIASES = _metric("aliases_total", "counter", "fate", "Aliases: linked, duplicate or refused.")
SHARED_IDS = _metric("shared_ids_total", "counter", "", "Times that a visitor id was found to be shared by a crowd.")
REMEMBERED = _metric("remembered", "gauge", "kind", "Aliases and past orders that the learner holds.")
DEAD_LETTERS = _metric("dead_letters_total", "counter", "reason", "Records that the learner could not use.")
FOREIGN = _metric("foreign_records_total", "counter", "", "Records of experiments that this group does not have.")
OUTCOMES = _metric(
    "outcomes_total", "counter", "experiment outcome", "Settled impressions: converted, unconverted or unknown."
)
ARM_OUTCOMES = _metric("arm_outcomes_total", "counter", "experiment arm outcome", "Outcomes learned from, by arm.")
CONVERTED = _metric(
    "converted_trials_total", "counter", "experiment", "Trials that have converted, open ones included."
)
VALUE = _metric("goal_value", "gauge", "experiment", "The goal's total value over settled trials. Refunds lower it.")
METRIC_TRIALS = _metric(
    "metric_trials_total", "counter", "experiment metric", "Settled trials in which a signal or guardrail happened."
)
CAPPED = _metric("capped_outcomes_total", "counter", "experiment", "Outcomes beyond their visitor's daily weight.")
CAPPED_ORDERS = _metric("capped_orders", "gauge", "experiment", "Orders that count for less than their amount.")
RESCALED_ORDERS = _metric(
    "rescaled_orders", "gauge", "experiment", "Orders converted from another unit, such as cents."
)
WITHOUT_CONTEXT = _metric(
    "impressions_without_context_total", "counter", "experiment", "Impressions with a missing or undeclared context."
)
OPEN = _metric("open_impressions", "gauge", "experiment", "Impressions whose window is open.")
WAITING = _metric("waiting_conversions", "gauge", "", "Conversions held in case their impression comes.")
SHARE = _metric("share_ratio", "gauge", "experiment", "The share of visitors who take part; 0 during a pause.")
HOLDOUT_SHARE = _metric("holdout_target_ratio", "gauge", "experiment", "The share of visitors meant for the holdout.")
LAG = _metric("lag_records", "gauge", "topic", "Records in an input topic that have not been read.")
WATERMARK_DELAY = _metric("watermark_delay_seconds", "gauge", "", "How far the watermark is behind the clock.")
SOURCE_DELAY = _metric("source_delay_seconds", "gauge", "source", "How far an ingested topic is behind the clock.")
SOURCE_HOLDING = _metric("source_holding", "gauge", "source", "1 while an ingested topic holds the watermark back.")
PUBLISHED_AGE = _metric("published_age_seconds", "gauge", "experiment", "Time since the last snapshot was published.")
COMMIT_SECONDS = _metric("last_commit_duration_seconds", "gauge", "", "How long the last commit took.")
GAPS = _metric("gaps_total", "counter", "source", "Times that records were lost before they could be joined.")
TRIM_FAILURES = _metric(
    "journal_trim_failures_total", "counter", "", "Times that old journal records were not deleted."
)
RECORDS_LOST = _metric("lost_records_total", "counter", "topic", "Offsets that expired before they were read.")
SET_ASIDE = _metric(
    "set_aside", "gauge", "experiment what", "1 while an experiment's model, or its last command, is set aside."
)
WITHDRAWN = _metric(
    "variant_withdrawn", "gauge", "experiment slot variant metric", "1 while a variant is withdrawn by this guardrail."
)
REACTIONS = _metric(
    "reactions_total", "counter", "experiment step", "Steps: probe_started, probe_ended, demoted, taken_back or forgot."
)
PROBING = _metric("probing", "gauge", "experiment", "1 while a probe keeps the leading variants from some visitors.")
DEMOTED = _metric("variant_demoted", "gauge", "experiment slot variant", "1 while a variant is demoted as broken.")
PAGE_RATIO = _metric(
    "page_conversion_ratio", "gauge", "experiment", "1, or after a fall in all layouts, the share of conversions left."
)
HEALTH = _metric(
    "health_level", "gauge", "experiment check", "What a health check found: 0 ok, 1 warning, 2 doubt or 3 fault."
)
COMMANDS_BLOCKED = _metric("commands_blocked", "gauge", "", "1 while commands wait behind one from a newer release.")
RELEARNING = _metric("relearning", "gauge", "experiment", "1 while the posterior is behind the stored trials.")
UNCONVERGED = _metric("unconverged_fits_total", "counter", "experiment", "Fits that stopped at their limit of steps.")
