# What needs a person. Every proxy reports every collection, so those alerts are merged by job and
# namespace. MongorollDown takes the job's name to contain "mongoroll".
groups:
  - name: mongoroll-proxies
    rules:
      - alert: MongorollDown
        expr: up{job=~".*mongoroll.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its clients cannot reach the database."

      - alert: MongorollNoLease
        expr: mongoroll_lease_held == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to the catalog. Check the database and the proxy's rights."

      - alert: MongorollClockInDoubt
        expr: mongoroll_clock_in_doubt == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} doubts the database's clock, and drops nothing. Its log has the way out."

      - alert: MongorollConnectionsRefused
        expr: increase(mongoroll_connections_refused_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} turns clients away. Raise max_connections, or find the leak."

      - alert: MongorollRefusals
        expr: sum by (job) (increase(mongoroll_refusals_total[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: An application keeps sending what a rolling collection cannot answer. Its errors name the way out.

      - alert: MongorollMaintenanceFailing
        expr: sum by (job) (increase(mongoroll_maintenance_failures_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Rolls or drops keep failing. `mongoroll status` has the cause.

      - alert: MongorollChangesWaiting
        expr: max by (job) (mongoroll_changes_waiting) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A rule is not in force. `mongoroll status` says which, and what `mongoroll apply` would expire.

  - name: mongoroll-collections
    rules:
      - alert: MongorollNeedsRepair
        expr: max by (job, namespace) (mongoroll_needs_repair) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The periods of {{ $labels.namespace }} differ from the catalog. Run `mongoroll repair`."

      - alert: MongorollDropOverdue
        expr: >
          max by (job, namespace) (mongoroll_drop_overdue_seconds) > 1800
          unless max by (job, namespace) (mongoroll_paused + mongoroll_needs_repair) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }} keeps expired data on disk. `mongoroll status` says why."

      - alert: MongorollPaused
        expr: max by (job, namespace) (mongoroll_paused) == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }} has been paused for a day, and grows until `mongoroll resume`."

      - alert: MongorollPeriodLimitReached
        expr: max by (job, namespace) (mongoroll_period_limit_reached) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }} has stopped rolling at max_periods. `mongoroll status` has the way out."

      - alert: MongorollUndatedDocuments
        expr: max by (job, namespace) (mongoroll_collection_undated_ratio)
          and on (job, namespace) mongoroll_obstacle{cause="undated"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the documents in {{ $labels.namespace }} have no readable time, and will
            never expire. Check the rule's time_field and time_format.

      # The causes that have no alert of their own.
      - alert: MongorollObstacle
        expr: >
          max by (job, namespace, cause) (mongoroll_obstacle{cause!~"archive|archive_failure|archive_gap|doubtful_clock|failure|needs_apply|needs_repair|overdue|paused|period_limit|stray_writes|undated"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }} has been held up for an hour ({{ $labels.cause }}). `mongoroll status` has the way out."

      - alert: MongorollSchemaConflict
        expr: max by (job, namespace) (mongoroll_schema_conflicts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A direct change of {{ $labels.namespace }} could not be applied. `mongoroll status` has the way out."

      # These counters appear with their first count, which increase() alone would miss.
      - alert: MongorollStrayWrites
        expr: >
          sum by (job, namespace) (
            increase(mongoroll_stray_documents_total[30m]) > 0
            or (mongoroll_stray_documents_total > 0 unless mongoroll_stray_documents_total offset 30m)
          )
        labels: {severity: warning}
        annotations:
          summary: "A client writes to {{ $labels.namespace }} around the proxy. Change its connection string."

      - alert: MongorollArchiveGap
        expr: >
          sum by (job, namespace) (
            increase(mongoroll_archive_stream_gaps_total[30m]) > 0
            or (mongoroll_archive_stream_gaps_total > 0 unless mongoroll_archive_stream_gaps_total offset 30m)
          )
        labels: {severity: warning}
        annotations:
          summary: "The archive's stream of {{ $labels.namespace }} has missed changes. The oplog may be too short."

      - alert: MongorollArchiveStoreDown
        expr: min by (job, namespace) (mongoroll_archive_store_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The archive's store for {{ $labels.namespace }} does not answer. Check its URL and credentials."

      - alert: MongorollArchiveFailing
        expr: sum by (job, namespace) (increase(mongoroll_archive_failures_total[30m])) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Archiving {{ $labels.namespace }} has failed again and again for two hours. `mongoroll status` has the cause."

      - alert: MongorollArchiveBehind
        expr: max by (job, namespace) (mongoroll_archive_lag_seconds) > 6 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Periods of {{ $labels.namespace }} have waited six hours for the archive, and stay on disk."

      - alert: MongorollArchiveStreamBehind
        expr: max by (job, namespace) (mongoroll_archive_stream_lag_seconds) > 900
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The archive's stream of {{ $labels.namespace }} is behind, and may fall off the oplog."
