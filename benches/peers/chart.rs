//! An SVG bar chart of ratios. The scale is logarithmic, and bars start from parity.

use crate::report::number;

const WIDTH: usize = 760;
const ROW: usize = 24;
const TOP: usize = 44;
const FOOT: usize = 30;
/// Where the column of peers starts, and the bars' own space.
const PEERS: usize = 262;
const PLOT: (f64, f64) = (410.0, 700.0);

#[derive(Clone)]
pub struct Bar {
    pub work: String,
    pub peer: &'static str,
    /// Above 1, the proxy is the better.
    pub times: f64,
}

pub fn svg(bars: &[Bar]) -> String {
    let mut bars: Vec<_> = bars.iter().filter(|bar| bar.times.is_normal()).collect();
    bars.sort_by(|a, b| b.times.total_cmp(&a.times));
    let least = bars.iter().map(|bar| bar.times).fold(0.5, f64::min).log10();
    let most = bars.iter().map(|bar| bar.times).fold(10.0, f64::max).log10();
    let x = |times: f64| PLOT.0 + (times.log10() - least) / (most - least) * (PLOT.1 - PLOT.0);
    let bottom = TOP + ROW * bars.len();
    let height = bottom + FOOT;

    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}""#),
        format!(r##"viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">"##),
        format!(r##"<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>"##),
        r#"<text x="16" y="26" font-size="14" font-weight="bold">"#.into(),
        "mongoroll beside its peers: above 1× is better (log scale)</text>".into(),
    ];
    for power in least.ceil() as i32..=most.floor() as i32 {
        let times = 10_f64.powi(power);
        let (at, label) = (x(times), bottom + 16);
        let stroke = if power == 0 { "#59636e" } else { "#e1e4e8" };
        parts.push(format!(r#"<path d="M{at:.1} {TOP}V{bottom}" stroke="{stroke}"/>"#));
        parts.push(format!(r##"<text x="{at:.1}" y="{label}" text-anchor="middle" fill="#59636e">{times}×</text>"##));
    }
    for (row, bar) in bars.iter().enumerate() {
        let (top, baseline) = (TOP + ROW * row + 5, TOP + ROW * row + 16);
        let (left, right) = (x(bar.times.min(1.0)), x(bar.times.max(1.0)));
        let fill = if bar.times < 1.0 { "#d97706" } else { "#2563eb" };
        parts.extend([
            format!(r#"<text x="16" y="{baseline}">{}</text>"#, text(&bar.work)),
            format!(r##"<text x="{PEERS}" y="{baseline}" fill="#59636e">vs {}</text>"##, text(bar.peer)),
            format!(r#"<rect x="{left:.1}" y="{top}" width="{:.1}" height="14" fill="{fill}"/>"#, right - left),
            format!(r#"<text x="{:.1}" y="{baseline}">{}×</text>"#, right + 6.0, number(bar.times)),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}

fn text(markdown: &str) -> String {
    markdown.replace('`', "").replace('&', "&amp;").replace('<', "&lt;")
}
