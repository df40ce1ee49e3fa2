# Prometheus rules for `millrace serve`, and for jobs that run with `--metrics-addr`.
# They take the scrape job to be named `millrace`. docs/monitoring.md says what to do about each.
groups:
  - name: millrace
    rules:
      - alert: MillraceDown
        expr: up{job="millrace"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: MillraceRunFailed
        expr: millrace_last_run_failed == 1
        labels: { severity: critical }
        annotations:
          summary: "The last run of {{ $labels.pipeline }} has failed"

      - alert: MillraceWaiting
        expr: millrace_waiting_seconds > 60
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} is waiting for: {{ $labels.on }} {{ $labels.name }} {{ $labels.table }}"

      - alert: MillraceSinkLagging
        expr: millrace_sink_lag_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The sink {{ $labels.sink }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind"

      - alert: MillraceSlowCommits
        expr: increase(millrace_sink_commit_seconds_total[15m]) / increase(millrace_sink_commits_total[15m]) > 30
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A commit to the sink {{ $labels.sink }} of {{ $labels.pipeline }} takes {{ $value | humanizeDuration }}"

      - alert: MillraceRestarting
        expr: increase(millrace_restarts_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} keeps starting again"

      - alert: MillraceRowsRejected
        expr: increase(millrace_rows_rejected_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} has rejected rows of {{ $labels.table }}"

      - alert: MillraceBackfillStalled
        expr: millrace_backfills > 0 and changes(millrace_backfill_remaining_rows[30m]) == 0 and millrace_backfill_remaining_rows > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "A backfill of {{ $labels.pipeline }} is making no progress"

      # Some sources keep their log for less than six hours, which is no fault of a job that keeps up.
      - alert: MillraceBinlogRunningOut
        expr: millrace_log_remaining_seconds < 6 * 3600 and millrace_log_remaining_seconds < max without (sink) (millrace_sink_lag_seconds)
        labels: { severity: critical }
        annotations:
          summary: "In {{ $value | humanizeDuration }} the source purges the log that {{ $labels.pipeline }} needs"

      - alert: MillraceSlotRunningOut
        expr: millrace_log_remaining_bytes < millrace_retained_log_bytes / 2
        labels: { severity: critical }
        annotations:
          summary: "The replication slot of {{ $labels.pipeline }} holds two thirds of the log that it may"

      - alert: MillraceLongPause
        expr: millrace_runs{state="paused"} > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The tenant {{ $labels.tenant }} has a paused run, whose source must keep its log"

      - alert: MillraceDiskQuotaNear
        expr: millrace_tenant_disk_bytes / millrace_tenant_disk_quota_bytes > 0.9
        labels: { severity: warning }
        annotations:
          summary: "The tenant {{ $labels.tenant }} uses {{ $value | humanizePercentage }} of its disk quota"
