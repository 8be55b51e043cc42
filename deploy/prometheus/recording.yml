groups:
  # Only the leader has these counts, and the next leader goes on from them. `max` joins them into one series,
  # so that a rate runs across a failover. Use these in place of the raw counters.
  - name: mvt-leader
    rules:
      - record: leader:mvt_impressions_total:max
        expr: max by (experiment, fate) (mvt_impressions_total)
      - record: leader:mvt_conversions_total:max
        expr: max by (fate) (mvt_conversions_total)
      - record: leader:mvt_converted_trials_total:max
        expr: max by (experiment) (mvt_converted_trials_total)
      - record: leader:mvt_goal_value:max
        expr: max by (experiment) (mvt_goal_value)
      - record: leader:mvt_outcomes_total:max
        expr: max by (experiment, outcome) (mvt_outcomes_total)
      - record: leader:mvt_arm_outcomes_total:max
        expr: max by (experiment, arm, outcome) (mvt_arm_outcomes_total)
      - record: leader:mvt_dead_letters_total:max
        expr: max by (reason) (mvt_dead_letters_total)
      - record: leader:mvt_gaps_total:max
        expr: max by (source) (mvt_gaps_total)
      - record: leader:mvt_reactions_total:max
        expr: max by (experiment, step) (mvt_reactions_total)
      - record: leader:mvt_holdout_target_ratio:max
        expr: max by (experiment) (mvt_holdout_target_ratio)
      - record: leader:mvt_watermark_delay_seconds:max
        expr: max(mvt_watermark_delay_seconds)

  # What the statistical alerts test. Each is taken over several spans: a short one notices soon on a busy site,
  # and a long one gathers enough on a quiet one.
  - name: mvt-evidence
    interval: 1m
    rules:
      - record: experiment:mvt_conversion:ratio
        expr: |
          sum by (experiment) (leader:mvt_outcomes_total:max{outcome="converted"})
          / (sum by (experiment) (leader:mvt_outcomes_total:max{outcome!="unknown"}) > 0)

      - record: span:mvt_opened:increase
        labels: { span: 15m }
        expr: sum by (experiment) (increase(leader:mvt_impressions_total:max{fate="opened"}[15m]))
      - record: span:mvt_opened:increase
        labels: { span: 4h }
        expr: sum by (experiment) (increase(leader:mvt_impressions_total:max{fate="opened"}[4h]))
      - record: span:mvt_opened:increase
        labels: { span: 3d }
        expr: sum by (experiment) (increase(leader:mvt_impressions_total:max{fate="opened"}[3d]))

      - record: span:mvt_outcomes:increase
        labels: { span: 15m }
        expr: increase(leader:mvt_outcomes_total:max[15m])
      - record: span:mvt_outcomes:increase
        labels: { span: 4h }
        expr: increase(leader:mvt_outcomes_total:max[4h])
      - record: span:mvt_outcomes:increase
        labels: { span: 3d }
        expr: increase(leader:mvt_outcomes_total:max[3d])

      - record: span:mvt_converted:increase
        labels: { span: 15m }
        expr: sum(increase(leader:mvt_converted_trials_total:max[15m]))
      - record: span:mvt_converted:increase
        labels: { span: 4h }
        expr: sum(increase(leader:mvt_converted_trials_total:max[4h]))
      - record: span:mvt_converted:increase
        labels: { span: 3d }
        expr: sum(increase(leader:mvt_converted_trials_total:max[3d]))

      - record: span:mvt_arm_outcomes:increase
        labels: { span: 1d }
        expr: increase(leader:mvt_arm_outcomes_total:max[1d])
      - record: span:mvt_arm_outcomes:increase
        labels: { span: 7d }
        expr: increase(leader:mvt_arm_outcomes_total:max[7d])

      - record: span:mvt_trials:increase
        expr: sum by (experiment, span) (span:mvt_arm_outcomes:increase) > 0
      - record: span:mvt_arm_trials:increase
        expr: sum by (experiment, span, arm) (span:mvt_arm_outcomes:increase{arm!="none"})
      - record: span:mvt_conversion:ratio
        expr: |
          sum by (experiment, span) (span:mvt_arm_outcomes:increase{outcome="converted", arm!="none"})
          / (sum by (experiment, span) (span:mvt_arm_trials:increase) > 0)
      - record: span:mvt_arm_conversion:ratio
        expr: |
          sum by (experiment, span, arm) (span:mvt_arm_outcomes:increase{outcome="converted"})
          / (span:mvt_arm_trials:increase > 0)
      - record: span:mvt_holdout:ratio
        expr: sum by (experiment, span) (span:mvt_arm_trials:increase{arm="holdout"}) / span:mvt_trials:increase

      - record: span:mvt_holdout_target:changes
        labels: { span: 1d }
        expr: changes(leader:mvt_holdout_target_ratio:max[1d])
      - record: span:mvt_holdout_target:changes
        labels: { span: 7d }
        expr: changes(leader:mvt_holdout_target_ratio:max[7d])

      # Outcomes settle a window after their decisions, so any recent target may be the one that applied.
      - record: experiment:mvt_holdout_target_ratio:min14d
        expr: min_over_time(leader:mvt_holdout_target_ratio:max[14d])
      - record: experiment:mvt_holdout_target_ratio:max14d
        expr: max_over_time(leader:mvt_holdout_target_ratio:max[14d])
      # The share seen, brought within that range.
      - record: span:mvt_holdout_target:ratio
        expr: |
          (span:mvt_holdout:ratio * 0 + on (experiment) group_left experiment:mvt_holdout_target_ratio:min14d)
            > span:mvt_holdout:ratio
          or (span:mvt_holdout:ratio * 0 + on (experiment) group_left experiment:mvt_holdout_target_ratio:max14d)
            < span:mvt_holdout:ratio
          or span:mvt_holdout:ratio
