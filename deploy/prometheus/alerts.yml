# Alerts for a server that runs with --set observers=prometheus. Name this file under `rule_files` in prometheus.yml.
# The server decides what counts as a doubt or a fall, so these agree with its webhook, its log and its dashboard.
groups:
  - name: hedgerow
    rules:
      - alert: HedgerowClientDoubted
        expr: hedgerow_site_doubted == 1 unless ignoring (state) hedgerow_site_state{state="revoked"} == 1
        # Long enough to span a restart of the server, so that each alert fires once.
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: Client {{ $labels.site }} is doubted. `hedgerow status` says why.

      - alert: HedgerowQuorumLost
        expr: hedgerow_quorum_lost == 1
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: Too few clients answer, so the model stands still.

      - alert: HedgerowScoreFell
        expr: hedgerow_score_fell == 1
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: The score is well below its best. `hedgerow rollback` returns to an earlier round.

      - alert: HedgerowCredentialExpiring
        expr: hedgerow_credential_end_timestamp_seconds
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: The credential of {{ $labels.holder }} ends at {{ $value | humanizeTimestamp }}.

      # A dead server cannot call its webhook. One that was within a minute of its end has probably finished.
      - alert: HedgerowServerGone
        expr: up == 0 and on (job, instance) last_over_time(hedgerow_seconds_left[1h]) > 60
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The server at {{ $labels.instance }} went away before its run had finished.
