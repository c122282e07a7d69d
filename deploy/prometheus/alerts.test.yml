# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'hedgerow_site_doubted{site="0"}', values: 0x20 }
      - { series: 'hedgerow_site_doubted{site="3"}', values: 0 1x4 stale _ 1x13 }
      - { series: 'hedgerow_site_state{site="3", state="revoked"}', values: 0x9 1x10 }
      - { series: hedgerow_quorum_lost, values: 0 1 0x18 }
      - { series: hedgerow_score_fell, values: 0 1 0x18 }
      - { series: 'hedgerow_credential_end_timestamp_seconds{holder="client-1"}', values: _ 86400 stale }
      - { series: 'up{job="a", instance="dead"}', values: 1 1 0x18 }
      - { series: 'hedgerow_seconds_left{job="a", instance="dead"}', values: 900 840 stale }
      - { series: 'up{job="a", instance="finished"}', values: 1 1 0x18 }
      - { series: 'hedgerow_seconds_left{job="a", instance="finished"}', values: 70 10 stale }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 0m, exp_samples: [] }
      - expr: count by (alertname, site, holder) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="HedgerowClientDoubted", site="3"}', value: 1 }
          - { labels: '{alertname="HedgerowQuorumLost"}', value: 1 }
          - { labels: '{alertname="HedgerowScoreFell"}', value: 1 }
          - { labels: '{alertname="HedgerowCredentialExpiring", holder="client-1"}', value: 1 }
      # The doubt outlasts a restart in minutes 6 and 7, and ends with the revocation.
      - expr: count by (site) (ALERTS{alertname="HedgerowClientDoubted"})
        eval_time: 7m
        exp_samples: [{ labels: '{site="3"}', value: 1 }]
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples: [{ labels: '{alertname="HedgerowServerGone", instance="dead"}', value: 1 }]
