# For `promtool test rules`. The pipeline `ill` has every trouble, and `well` has none.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="millrace", pipeline="ill"}', values: 0x40 }
      - { series: 'up{job="millrace", pipeline="well"}', values: 1x40 }
      - { series: 'millrace_last_run_failed{pipeline="ill"}', values: 1x40 }
      - { series: 'millrace_last_run_failed{pipeline="well"}', values: 0x40 }
      - { series: 'millrace_waiting_seconds{pipeline="ill"}', values: 0+60x40 }
      - { series: 'millrace_waiting_seconds{pipeline="well"}', values: 6x40 }
      - { series: 'millrace_sink_lag_seconds{pipeline="ill", sink="dw"}', values: 0+60x40 }
      - { series: 'millrace_sink_lag_seconds{pipeline="well", sink="dw"}', values: 60x40 }
      - { series: 'millrace_sink_commits_total{pipeline="ill"}', values: 0+1x40 }
      - { series: 'millrace_sink_commit_seconds_total{pipeline="ill"}', values: 0+45x40 }
      - { series: 'millrace_sink_commits_total{pipeline="well"}', values: 7x40 }
      - { series: 'millrace_sink_commit_seconds_total{pipeline="well"}', values: 1x40 }
      - { series: 'millrace_restarts_total{pipeline="ill"}', values: 0+1x40 }
      - { series: 'millrace_restarts_total{pipeline="well"}', values: 9x35 10x4 }
      - { series: 'millrace_rows_rejected_total{pipeline="ill"}', values: 0x35 1x4 }
      - { series: 'millrace_rows_rejected_total{pipeline="well"}', values: 5x40 }
      - { series: 'millrace_backfills{pipeline="ill"}', values: 1x40 }
      - { series: 'millrace_backfill_remaining_rows{pipeline="ill"}', values: 900x40 }
      - { series: 'millrace_backfills{pipeline="well"}', values: 1x40 }
      - { series: 'millrace_backfill_remaining_rows{pipeline="well"}', values: 900-1x40 }
      - { series: 'millrace_log_remaining_seconds{pipeline="ill"}', values: 3600-60x40 }
      - { series: 'millrace_log_remaining_seconds{pipeline="well"}', values: 3540x40 }
      - { series: 'millrace_log_remaining_bytes{pipeline="ill"}', values: 1000-20x40 }
      - { series: 'millrace_retained_log_bytes{pipeline="ill"}', values: 0+20x40 }
      - { series: 'millrace_log_remaining_bytes{pipeline="well"}', values: 990x40 }
      - { series: 'millrace_retained_log_bytes{pipeline="well"}', values: 10x40 }
      - { series: 'millrace_tenant_disk_bytes{pipeline="ill"}', values: 95x40 }
      - { series: 'millrace_tenant_disk_quota_bytes{pipeline="ill"}', values: 100x40 }
      - { series: 'millrace_tenant_disk_bytes{pipeline="well"}', values: 50x40 }
      - { series: 'millrace_tenant_disk_quota_bytes{pipeline="well"}', values: 100x40 }
      - { series: 'millrace_runs{pipeline="ill", state="paused"}', values: 1x40 }
      - { series: 'millrace_runs{pipeline="well", state="running"}', values: 1x40 }
    promql_expr_test:
      - expr: count by (pipeline) (count by (pipeline, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 40m
        exp_samples: [{ labels: '{pipeline="ill"}', value: 12 }]
