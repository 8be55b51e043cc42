# docs/monitoring.md says what to do about each. They need recording.yml.
groups:
  - name: mvt-health
    rules:
      - alert: MvtLearnerDown
        expr: absent(mvt_learner_leader == 1)
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: No learner leads, so nothing is being learned.

      - alert: MvtWatermarkStuck
        expr: |
          leader:mvt_watermark_delay_seconds:max > 300
          and deriv(leader:mvt_watermark_delay_seconds:max[5m]) > 0.99
          unless on () mvt_source_holding > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The watermark has stopped {{ $value | humanizeDuration }} behind, so no window closes.

      - alert: MvtSourceBehind
        expr: max by (source) (mvt_source_delay_seconds and mvt_source_holding > 0) > 300
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Ingest is {{ $value | humanizeDuration }} behind on {{ $labels.source }}, and windows wait for it.

      # In seconds, since no number of records is right for every site.
      - alert: MvtLearnerLagging
        expr: |
          leader:mvt_watermark_delay_seconds:max > 120 and on () max(mvt_lag_records) > 0
          unless deriv(leader:mvt_watermark_delay_seconds:max[5m]) > 0.99
          unless on () mvt_source_holding > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The learner is {{ $value | humanizeDuration }} behind its input.

      - alert: MvtSnapshotStale
        expr: max without (experiment) (mvt_snapshot_age_seconds) > 180
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves a snapshot that is {{ $value | humanizeDuration }} old."

      # A site that decides in process has never had a worker.
      - alert: MvtWorkersDown
        expr: count(last_over_time(mvt_worker_ready[1d])) unless count(mvt_worker_ready == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker is ready to decide.

      - alert: MvtWorkerCannotReadCommands
        expr: mvt_worker_hears_commands == 0 and mvt_worker_connected == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read the commands topic, so a pause reaches it only through a learner."

      - alert: MvtTokensInvalid
        expr: |
          sum by (experiment) (increase(mvt_tokens_total{status="invalid"}[30m])) >= 20
          > 0.25 * sum by (experiment) (increase(mvt_tokens_total[30m]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Many tokens for {{ $labels.experiment }} are not valid, so those visitors may see another page.

      - alert: MvtEventsUnconfirmed
        expr: |
          sum(increase(mvt_events_sent_total{result="unconfirmed"}[10m])) >= 5
          > 0.01 * sum(increase(mvt_events_sent_total[10m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Kafka is not confirming the events that workers send.

      - alert: MvtSetAside
        expr: max by (experiment, what) (mvt_set_aside) > 0
        labels: { severity: critical }
        annotations:
          summary: The learner has set aside a {{ $labels.what }} of {{ $labels.experiment }}.

      # The metric is absent while no learner leads, and a failover must not end the alert and raise it again.
      - alert: MvtVariantWithdrawn
        expr: max by (experiment, slot, variant, metric) (max_over_time(mvt_variant_withdrawn[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            In {{ $labels.experiment }}, {{ $labels.slot }}={{ $labels.variant }} was withdrawn for breaking the
            guardrail on {{ $labels.metric }}.

      - alert: MvtVariantDemoted
        expr: max by (experiment, slot, variant) (max_over_time(mvt_variant_demoted[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            In {{ $labels.experiment }}, {{ $labels.slot }}={{ $labels.variant }} seems to be broken: it has lost its
            conversions, while layouts without it have theirs.

      - alert: MvtConversionsFell
        expr: min by (experiment) (min_over_time(mvt_page_conversion_ratio[5m])) < 0.5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.experiment }} has under half of its usual conversions, whatever the layout."

      - alert: MvtCommandsBlocked
        expr: max(mvt_commands_blocked) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No command is carried out, since one is from a newer release than the learner.

      - alert: MvtJournalNotTrimmed
        expr: sum(increase(mvt_journal_trim_failures_total[5m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Kafka refuses to delete old journal records, so the journal keeps growing.

      - alert: MvtRecordsLost
        expr: increase(leader:mvt_gaps_total:max{source!="flood"}[1d]) > 0
        labels: { severity: warning }
        annotations:
          summary: Records were lost before they could be joined ({{ $labels.source }}).

  - name: mvt-data
    interval: 1m
    rules:
      - alert: MvtDeadLettersRising
        expr: |
          sum(increase(leader:mvt_dead_letters_total:max[1h])) >= 5
          > 0.001 * sum(increase(leader:mvt_impressions_total:max[1h]) or increase(leader:mvt_conversions_total:max[1h]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | printf "%.0f" }} records in the last hour could not be used.'

      - alert: MvtIngestDeadLetters
        expr: |
          sum by (source) (increase(mvt_ingest_records_total{fate="rejected"}[1h])) >= 5
          > 0.001 * sum by (source) (increase(mvt_ingest_records_total{fate=~"relayed|rejected"}[1h]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | printf "%.0f" }} records of {{ $labels.source }} in the last hour could not be used.'

      - alert: MvtLateEventsRising
        expr: |
          sum by (experiment) (increase(leader:mvt_impressions_total:max{fate="late"}[1h])) >= 5
            > 0.01 * sum by (experiment) (increase(leader:mvt_impressions_total:max{fate!~"off|forced"}[1h]))
          or sum(increase(leader:mvt_conversions_total:max{fate="late"}[1h])) >= 5
            > 0.01 * sum(increase(leader:mvt_conversions_total:max{fate!="unheeded"}[1h]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value | printf "%.0f" }} {{ with $labels.experiment }}impressions of {{ . }}{{ else }}conversions{{ end }}
            in the last hour came too late to be learned from.

      # Both the impressions that opened and those that settled must promise 20, because conversions trail
      # a burst of traffic, and end before its windows do.
      - alert: MvtConversionsStopped
        expr: |
          count(
            span:mvt_converted:increase == 0
            and sum by (span) (span:mvt_opened:increase * on (experiment) group_left experiment:mvt_conversion:ratio) > 20
            and sum by (span) (span:mvt_outcomes:increase * on (experiment) group_left experiment:mvt_conversion:ratio) > 20
          )
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Impressions come, but none converts.

      # Matches are counted over all experiments. This sees one go quiet, or never start, a window later.
      - alert: MvtExperimentNotConverting
        expr: |
          count by (experiment) (
            sum by (experiment, span) (span:mvt_outcomes:increase{span!="15m"})
              * on (experiment) group_left experiment:mvt_conversion:ratio > 20
            and on (experiment, span) span:mvt_outcomes:increase{outcome="converted"} == 0
            or leader:mvt_outcomes_total:max{outcome="unconverted"} > 10000
            and on (experiment) experiment:mvt_conversion:ratio == 0
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No trial of {{ $labels.experiment }} converts.

      - alert: MvtVerdictWithheld
        expr: max by (experiment, check) (mvt_health_level) == 3
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The data of {{ $labels.experiment }} fail the check {{ $labels.check }}, so it gets no verdict.

      # Below, variances are taken 5 times over: a visitor keeps their arm, and counts up to 5 times a day.
      - alert: MvtHoldoutShareOff
        expr: |
          max by (experiment) (
            span:mvt_holdout:ratio
            and abs(span:mvt_holdout:ratio - span:mvt_holdout_target:ratio) > 0.1 * span:mvt_holdout_target:ratio
            and abs(span:mvt_holdout:ratio - span:mvt_holdout_target:ratio)
              > 4 * sqrt(5 * span:mvt_holdout_target:ratio * (1 - span:mvt_holdout_target:ratio) / span:mvt_trials:increase)
            and span:mvt_holdout_target:ratio * span:mvt_trials:increase >= 25
          )
          and leader:mvt_holdout_target_ratio:max > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The holdout of {{ $labels.experiment }} has {{ $value | humanizePercentage }} of outcomes, not its share.

      - alert: MvtBanditWorseThanHoldout
        expr: |
          max by (experiment) (
            span:mvt_arm_conversion:ratio{arm="holdout"} - ignoring (arm) span:mvt_arm_conversion:ratio{arm="bandit"}
            > 3 * sqrt(
              5 * span:mvt_conversion:ratio * (1 - span:mvt_conversion:ratio)
              * sum without (arm) (1 / span:mvt_arm_trials:increase)
            )
            and span:mvt_conversion:ratio * min without (arm) (span:mvt_arm_trials:increase) >= 10
            and span:mvt_holdout_target:changes == 0  # or the arms have seen different days
          )
          and leader:mvt_holdout_target_ratio:max > 0
        for: 1h
        labels: { severity: critical }
        annotations:
          summary: In {{ $labels.experiment }} the bandit's rate is clearly below the holdout's.
