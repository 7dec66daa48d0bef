//! The exporter's recorder, with histograms that are plain atomic buckets. The exporter's
//! own keep every sample until they are folded in, which is too much work for each request.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use metrics::{Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, SharedString, Unit};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use parking_lot::Mutex;

use super::text;

const BUCKETS: usize = 16;
/// The upper bounds of a histogram whose name ends in `_size`, which counts things.
const SIZES: [f64; BUCKETS] = [2., 3., 4., 6., 8., 12., 16., 24., 32., 48., 64., 96., 128., 192., 256., 384.];
/// Those of any other.
const SECONDS: [f64; BUCKETS] =
    [1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0];

struct Buckets {
    bounds: &'static [f64; BUCKETS],
    /// Not cumulative. The last has no bound.
    counts: [AtomicU64; BUCKETS + 1],
    /// What the values are multiplied by in `sum`.
    scale: f64,
    sum: AtomicU64,
}

impl HistogramFn for Buckets {
    fn record(&self, value: f64) {
        self.counts[self.bounds.partition_point(|bound| *bound < value)].fetch_add(1, Relaxed);
        self.sum.fetch_add((value * self.scale) as u64, Relaxed);
    }
}

impl Buckets {
    fn new(name: &str) -> Self {
        let (bounds, scale) = if name.ends_with("_size") { (&SIZES, 1.0) } else { (&SECONDS, 1e9) };
        Buckets { bounds, counts: Default::default(), scale, sum: AtomicU64::new(0) }
    }

    fn write(&self, out: &mut String, key: &Key) {
        let bounds: Vec<_> = self.bounds.iter().map(f64::to_string).chain(["+Inf".into()]).collect();
        let (name, labels) = (key.name(), || key.labels().map(|label| (label.key(), label.value())));
        let mut total = 0;
        for (count, bound) in self.counts.iter().zip(&bounds) {
            total += count.load(Relaxed);
            text::sample(out, format_args!("{name}_bucket"), labels().chain([("le", bound.as_str())]), total);
        }
        text::sample(out, format_args!("{name}_sum"), labels(), self.sum.load(Relaxed) as f64 / self.scale);
        text::sample(out, format_args!("{name}_count"), labels(), total);
    }
}

#[derive(Clone, Default)]
struct Family {
    meaning: String,
    series: HashMap<Key, Arc<Buckets>>,
}

pub struct Recorder {
    exporter: PrometheusRecorder,
    histograms: Mutex<BTreeMap<String, Family>>,
}

impl Recorder {
    pub fn new() -> Self {
        Recorder { exporter: PrometheusBuilder::new().build_recorder(), histograms: Mutex::default() }
    }

    pub fn write(&self, out: &mut String) {
        let histograms = self.histograms.lock().clone();
        for (name, family) in histograms {
            text::family(out, &name, "histogram", &family.meaning);
            family.series.iter().for_each(|(key, buckets)| buckets.write(out, key));
        }
        out.push_str(&self.exporter.handle().render());
    }
}

/// The exporter takes two backslashes in a label for one, and so could give two names one series.
fn distinct(key: &Key) -> Key {
    let labels =
        key.labels().map(|label| metrics::Label::new(label.key().to_owned(), label.value().replace('\\', r"\\")));
    Key::from_parts(key.name().to_owned(), labels.collect::<Vec<_>>())
}

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, meaning: SharedString) {
        self.exporter.describe_counter(name, unit, meaning);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, meaning: SharedString) {
        self.exporter.describe_gauge(name, unit, meaning);
    }

    fn describe_histogram(&self, name: KeyName, _: Option<Unit>, meaning: SharedString) {
        self.histograms.lock().entry(name.as_str().to_owned()).or_default().meaning = meaning.into_owned();
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata) -> Counter {
        self.exporter.register_counter(&distinct(key), metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata) -> Gauge {
        self.exporter.register_gauge(&distinct(key), metadata)
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        let mut histograms = self.histograms.lock();
        let family = histograms.entry(key.name().to_owned()).or_default();
        Histogram::from_arc(family.series.entry(key.clone()).or_insert_with(|| Buckets::new(key.name()).into()).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_include_their_bound() {
        let (recorder, mut text) = (Recorder::new(), String::new());
        metrics::with_local_recorder(&recorder, || {
            for seconds in [0.25, 0.5, 60.0] {
                metrics::histogram!("took", "route" => "a").record(seconds);
            }
        });
        recorder.write(&mut text);
        for (bound, count) in [("0.1", 0), ("0.25", 1), ("30", 2), ("+Inf", 3)] {
            assert!(text.contains(&format!("took_bucket{{route=\"a\",le=\"{bound}\"}} {count}\n")), "{text}");
        }
        assert!(text.contains("took_sum{route=\"a\"} 60.75\ntook_count{route=\"a\"} 3\n"), "{text}");
    }
}
