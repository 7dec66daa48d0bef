# Each test lists every alert that fires, so one that fires wrongly fails it too.
rule_files:
  - ../../../deploy/monitoring/alerts.yml
evaluation_interval: 5m

tests:
  - name: passing trouble wakes nobody
    interval: 1m
    input_series:
      - {series: 'up{job="mongoroll"}', values: 1x8 0x2 1x120}
      - {series: 'up{job="other"}', values: 0x130}
      - {series: 'mongoroll_lease_held{job="j"}', values: 1x8 0x2 1x120}
      - {series: 'mongoroll_clock_in_doubt{job="j"}', values: 0x8 1x2 0x120}
      - {series: 'mongoroll_connections_refused_total{job="j"}', values: 7x130}
      - {series: 'mongoroll_refusals_total{job="j"}', values: 0x8 1x120}
      - {series: 'mongoroll_maintenance_failures_total{job="j"}', values: 0x8 0+1x5 5x120}
      - {series: 'mongoroll_changes_waiting{job="j"}', values: 1x45 0x85}
      - {series: 'mongoroll_paused{job="j", namespace="a.b"}', values: 1x130}
      - {series: 'mongoroll_needs_repair{job="j", namespace="a.b"}', values: 0x130}
      # Overdue because it is paused.
      - {series: 'mongoroll_drop_overdue_seconds{job="j", namespace="a.b"}', values: 0+60x130}
      - {series: 'mongoroll_drop_overdue_seconds{job="j", namespace="a.c"}', values: 600x130}
      - {series: 'mongoroll_period_limit_reached{job="j", namespace="a.b"}', values: 1x8 0x120}
      - {series: 'mongoroll_obstacle{job="j", namespace="a.b", cause="paused"}', values: 1x130}
      - {series: 'mongoroll_obstacle{job="j", namespace="a.b", cause="altering"}', values: 1x45 stale}
      - {series: 'mongoroll_collection_undated_ratio{job="j", namespace="a.b"}', values: 0.05x130}
      - {series: 'mongoroll_schema_conflicts{job="j", namespace="a.b"}', values: 1x8 0x120}
      - {series: 'mongoroll_stray_documents_total{job="j", namespace="a.b"}', values: 0x130}
      - {series: 'mongoroll_archive_stream_gaps_total{job="j", namespace="a.b"}', values: 0x130}
      - {series: 'mongoroll_archive_store_up{job="j", namespace="a.b"}', values: 0x8 1x120}
      - {series: 'mongoroll_archive_lag_seconds{job="j", namespace="a.b"}', values: 0+60x130}
      - {series: 'mongoroll_archive_stream_lag_seconds{job="j", namespace="a.b"}', values: 60x130}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 2h, exp_samples: []}

  - name: lasting trouble of a proxy
    interval: 1m
    input_series:
      - {series: 'up{job="mongoroll"}', values: 0x70}
      - {series: 'mongoroll_lease_held{job="j"}', values: 0x70}
      - {series: 'mongoroll_clock_in_doubt{job="j"}', values: 1x70}
      - {series: 'mongoroll_connections_refused_total{job="j"}', values: 0+1x70}
      - {series: 'mongoroll_refusals_total{job="j"}', values: 0+1x70}
      - {series: 'mongoroll_maintenance_failures_total{job="j"}', values: 0+1x70}
      - {series: 'mongoroll_changes_waiting{job="j"}', values: 1x70}
    promql_expr_test:
      - expr: &firing count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="MongorollDown"}', value: 1}
          - {labels: '{alertname="MongorollNoLease"}', value: 1}
          - {labels: '{alertname="MongorollClockInDoubt"}', value: 1}
          - {labels: '{alertname="MongorollConnectionsRefused"}', value: 1}
          - {labels: '{alertname="MongorollRefusals"}', value: 1}
          - {labels: '{alertname="MongorollMaintenanceFailing"}', value: 1}
          - {labels: '{alertname="MongorollChangesWaiting"}', value: 1}

  - name: lasting trouble of a collection fires once, however many proxies report it
    interval: 5m
    input_series:
      - {series: 'mongoroll_drop_overdue_seconds{instance="1", namespace="a.late"}', values: 0+300x300}
      - {series: 'mongoroll_drop_overdue_seconds{instance="2", namespace="a.late"}', values: 0+300x300}
      - {series: 'mongoroll_drop_overdue_seconds{namespace="a.restored"}', values: 0+300x300}
      - {series: 'mongoroll_needs_repair{namespace="a.restored"}', values: 1x300}
      - {series: 'mongoroll_paused{namespace="a.restored"}', values: 0x300}
      - {series: 'mongoroll_paused{namespace="a.paused"}', values: 1x300}
      - {series: 'mongoroll_period_limit_reached{namespace="a.full"}', values: 1x300}
      - {series: 'mongoroll_collection_undated_ratio{instance="1", namespace="a.undated"}', values: 0.5x300}
      - {series: 'mongoroll_obstacle{instance="1", namespace="a.undated", cause="undated"}', values: 1x300}
      - {series: 'mongoroll_obstacle{instance="1", namespace="a.held", cause="index_build"}', values: 1x300}
      - {series: 'mongoroll_obstacle{instance="2", namespace="a.held", cause="index_build"}', values: 1x300}
      - {series: 'mongoroll_schema_conflicts{namespace="a.changed"}', values: 1x300}
      - {series: 'mongoroll_archive_store_up{namespace="a.kept"}', values: 0x300}
      - {series: 'mongoroll_archive_failures_total{namespace="a.kept"}', values: 0+1x300}
      - {series: 'mongoroll_archive_lag_seconds{namespace="a.kept"}', values: 0+300x300}
      - {series: 'mongoroll_archive_stream_lag_seconds{namespace="a.kept"}', values: 0+300x300}
    promql_expr_test:
      - expr: *firing
        eval_time: 1d10m
        exp_samples:
          - {labels: '{alertname="MongorollDropOverdue", namespace="a.late"}', value: 1}
          - {labels: '{alertname="MongorollNeedsRepair", namespace="a.restored"}', value: 1}
          - {labels: '{alertname="MongorollPaused", namespace="a.paused"}', value: 1}
          - {labels: '{alertname="MongorollPeriodLimitReached", namespace="a.full"}', value: 1}
          - {labels: '{alertname="MongorollUndatedDocuments", namespace="a.undated"}', value: 1}
          - {labels: '{alertname="MongorollObstacle", namespace="a.held"}', value: 1}
          - {labels: '{alertname="MongorollSchemaConflict", namespace="a.changed"}', value: 1}
          - {labels: '{alertname="MongorollArchiveStoreDown", namespace="a.kept"}', value: 1}
          - {labels: '{alertname="MongorollArchiveFailing", namespace="a.kept"}', value: 1}
          - {labels: '{alertname="MongorollArchiveBehind", namespace="a.kept"}', value: 1}
          - {labels: '{alertname="MongorollArchiveStreamBehind", namespace="a.kept"}', value: 1}

  - name: a counter's first count fires as a later one does, and then clears
    interval: 1m
    input_series:
      - {series: 'mongoroll_stray_documents_total{namespace="a.first"}', values: _x60 1x60}
      - {series: 'mongoroll_stray_documents_total{namespace="a.later"}', values: 4x59 5x60}
      - {series: 'mongoroll_archive_stream_gaps_total{namespace="a.first"}', values: _x60 1x60}
      - {series: 'mongoroll_archive_stream_gaps_total{namespace="a.later"}', values: 4x59 5x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="MongorollStrayWrites", namespace="a.first"}', value: 1}
          - {labels: '{alertname="MongorollStrayWrites", namespace="a.later"}', value: 1}
          - {labels: '{alertname="MongorollArchiveGap", namespace="a.first"}', value: 1}
          - {labels: '{alertname="MongorollArchiveGap", namespace="a.later"}', value: 1}
      - {expr: *firing, eval_time: 100m, exp_samples: []}
