# Alert rules for Prometheus. List this file under `rule_files`, and scrape with a read key:
#
#   - job_name: quantab
#     authorization: {credentials_file: /etc/prometheus/quantab.key}
#     static_configs: [{targets: ["quantab:8000"]}]
#
# Every server on one store gives the same series, so the rules take their maximum.
groups:
  - name: quantab
    rules:
      - alert: QuantabGuardrailBreached
        expr: max by (experiment, measure, variant) (quantab_guardrail_state{state="breached"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.experiment }} is still running with {{ $labels.measure }} breached in {{ $labels.variant }}."
      - alert: QuantabDataUntrustworthy
        expr: max by (experiment) (quantab_experiment_trustworthy) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The data of {{ $labels.experiment }} has failed a check. See `quantab status`."
      - alert: QuantabFeedStale
        expr: time() - max by (experiment, metric) (quantab_experiment_fresh_timestamp_seconds) > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: "A variant of {{ $labels.experiment }} has sent next to no {{ $labels.metric }} for six hours."
      - alert: QuantabRolloutHalted
        expr: max by (experiment) (quantab_rollout_state{state="halted"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.experiment }} is halted. See `quantab status`."
      - alert: QuantabRolloutStalled
        expr: time() - max by (experiment) (quantab_rollout_hold_timestamp_seconds) > 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.experiment }} is a day past its hold. See `quantab status`."
      - alert: QuantabMonitorBehind
        expr: max by (state) (quantab_jobs) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Jobs are {{ $labels.state }}, so harm may go unseen. See `quantab jobs`."
      - alert: QuantabMonitorRestarting
        expr: increase(quantab_monitor_restarts_total[15m]) > 2
        labels: {severity: critical}
        annotations:
          summary: "The monitor of {{ $labels.instance }} keeps dying, so harm may go unseen. See that server's log."
      - alert: QuantabUnreachable
        expr: absent(quantab_status_readable == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No quantab server can be scraped and read its store.
