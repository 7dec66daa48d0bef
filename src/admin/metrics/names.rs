//! The meaning of each metric that is recorded with a `metrics` macro.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};

/// Those without labels, which show as zero from the start. A name that ends in `_total` is a counter's.
const PLAIN: &[(&str, &str)] = &[
    ("mongoroll_backend_commands_total", "Commands sent to the database for clients."),
    ("mongoroll_batched_delete_events_total", "Expired documents reported to change streams without being deleted."),
    ("mongoroll_buffered_bytes", "Memory held by the batches of open cursors."),
    ("mongoroll_cache_bytes", "Memory held by the cache of closed periods' results."),
    ("mongoroll_cache_hits_total", "Results of closed periods that came from the cache."),
    ("mongoroll_cache_misses_total", "Results of closed periods that could have been cached, and were read."),
    ("mongoroll_carried_documents_total", "Survivors copied out of a period that was being retired."),
    ("mongoroll_changes_waiting", "Changes that waited for `mongoroll apply` when this proxy last looked."),
    ("mongoroll_clock_in_doubt", "1 while this proxy destroys nothing because it doubts the database's clock."),
    ("mongoroll_connections", "Open client connections."),
    ("mongoroll_connections_refused_total", "Connections closed because max_connections was reached."),
    ("mongoroll_cursors", "Open cursors on rolling collections."),
    ("mongoroll_insert_groups_failed_total", "Groups of inserts that failed, so that each insert went alone."),
    ("mongoroll_key_filter_bytes", "Memory held by key filters."),
    ("mongoroll_key_filters_built_total", "Automatic key filters that this proxy built."),
    ("mongoroll_key_filters_withdrawn", "Automatic key filters that are out of use, mostly because of updates."),
    ("mongoroll_lease_held", "1 while this proxy has its lease on the catalog."),
    ("mongoroll_maintenance_failures_total", "Maintenance steps that failed and will be tried again."),
    ("mongoroll_moves_total", "Documents moved to the open period."),
    ("mongoroll_periods_dropped_total", "Periods that this proxy dropped."),
    ("mongoroll_probes_total", "Searches of one or more periods for the holder of a unique key."),
    ("mongoroll_refusals_total", "Requests refused because they cannot be answered rightly."),
    ("mongoroll_rolls_total", "Periods that this proxy opened."),
    ("mongoroll_secondary_reads_total", "Reads sent to a secondary."),
    ("mongoroll_set_aside_documents_total", "Expired holders of a unique key, kept for the archive or a pause."),
    ("mongoroll_slow_requests_total", "Requests that took longer than slow_request_ms."),
    ("mongoroll_swept_documents_total", "Expired documents deleted one by one."),
];

const LABELLED: &[(&str, &str)] = &[
    ("mongoroll_archive_failures_total", "Attempts to archive that failed and will be made again."),
    ("mongoroll_archive_lag_seconds", "How long the oldest retired period has waited for the archive."),
    ("mongoroll_archive_pending_periods", "Retired periods that wait for the archive."),
    ("mongoroll_archive_store_up", "1 while the archive's store answers."),
    ("mongoroll_archive_stream_gaps_total", "Times that the archive's change stream could not be resumed."),
    ("mongoroll_archive_stream_lag_seconds", "How far the archive's change stream is behind."),
    ("mongoroll_archive_written_bytes_total", "Bytes written to the archive's store."),
    ("mongoroll_build_info", "Always 1; the label has the version."),
    ("mongoroll_periods_pruned_total", "Periods that requests had no need to ask."),
    ("mongoroll_periods_touched_total", "Periods to which requests sent a command."),
    ("mongoroll_request_errors_total", "Client requests that failed as a whole."),
    ("mongoroll_requests_total", "Client requests."),
    ("mongoroll_stray_documents_total", "Documents found to have been written around the proxy."),
];

pub fn describe() {
    let is_counter = |name: &str| name.ends_with("_total");
    for &(name, meaning) in PLAIN.iter().chain(LABELLED) {
        if is_counter(name) { describe_counter!(name, meaning) } else { describe_gauge!(name, meaning) }
    }
    for &(name, _) in PLAIN {
        if is_counter(name) { counter!(name).absolute(0) } else { gauge!(name).set(0) }
    }
    describe_histogram!("mongoroll_insert_group_size", "Client inserts that went to the database as one.");
    describe_histogram!("mongoroll_request_duration_seconds", "Time from a request to its reply.");
    describe_histogram!("mongoroll_request_overhead_seconds", "The part of a request not spent awaiting the database.");
}
