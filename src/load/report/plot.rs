//! Line plots as SVG, which stand alone or go inside the page.

use super::{by_scenario, markup};
use crate::load::results::{Latency, LoadRun, ScenarioResult};

const COLOURS: [&str; 2] = ["#c8452c", "#1668b8"];
const HEIGHT: f64 = 300.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 68.0;
const BOTTOM: f64 = 44.0;
/// About how wide a character of a label is.
const CHARACTER: f64 = 6.0;

/// An axis from zero.
struct Axis {
    end: f64,
    ticks: Vec<(f64, String)>,
}

struct Plot<'a> {
    title: String,
    width: f64,
    x: Axis,
    x_title: &'a str,
    lines: Vec<PlotLine<'a>>,
    /// Named stretches of the x axis.
    bands: Vec<(f64, f64, String)>,
}

struct PlotLine<'a> {
    label: &'a str,
    colour: &'static str,
    /// Runs of points, which dots join where nothing was measured.
    stretches: Vec<Vec<(f64, f64)>>,
}

/// The kubelet's descriptors over time. Runs are lined up at the start of each scenario that they share.
pub fn fds(runs: &[LoadRun]) -> String {
    let mut lines = empty_lines(runs);
    let (mut bands, mut start) = (Vec::new(), 0.0);
    for (name, outcomes) in by_scenario(runs) {
        let (mut length, mut alongside) = (0.0f64, 0);
        for ((run, line), outcome) in runs.iter().zip(&mut lines).zip(outcomes) {
            let Some(ScenarioResult { from_s, to_s, fds: Some(_), .. }) = outcome else { continue };
            let during = run.samples.iter().filter(|sample| *from_s < sample.at_s && sample.at_s <= *to_s);
            line.stretches
                .push(during.map(|sample| (start + sample.at_s - from_s, sample.fds as f64)).collect());
            length = length.max(to_s - from_s);
            let at_once = run.scenarios.iter().filter(|other| (other.from_s, other.to_s) == (*from_s, *to_s));
            alongside = alongside.max(at_once.count().saturating_sub(1));
        }
        if length > 0.0 {
            let name = if alongside > 0 { format!("{name} and {alongside} more") } else { name.into() };
            bands.push((start, start + length, name));
            start += length;
        }
    }
    let x = Axis { end: start.max(1.0), ..Axis::up_to(start) };
    Plot {
        title: "The kubelet's open file descriptors".into(),
        width: 880.0,
        x,
        x_title: "seconds",
        lines,
        bands,
    }
    .svg()
}

/// One scenario's latency by percentile, if any run has timed it.
pub fn latency(runs: &[LoadRun], name: &str, outcomes: &[Option<&ScenarioResult>]) -> Option<String> {
    let mut lines = empty_lines(runs);
    for (line, outcome) in lines.iter_mut().zip(outcomes) {
        let points = outcome.and_then(|outcome| outcome.latency.as_ref()).map(Latency::points);
        line.stretches.extend(points.map(|points| (0..).map(f64::from).zip(points).collect()));
    }
    lines.retain(|line| !line.stretches.is_empty());
    lines.first()?;
    let ticks: Vec<_> = (0..).map(f64::from).zip(Latency::NAMES.map(String::from)).collect();
    let x = Axis { end: ticks.len() as f64 - 1.0, ticks };
    let title = format!("{name}: latency in milliseconds");
    Some(Plot { title, width: 432.0, x, x_title: "percentile", lines, bands: Vec::new() }.svg())
}

fn empty_lines(runs: &[LoadRun]) -> Vec<PlotLine<'_>> {
    // A single run is drawn in blue. Red is for the first of two, which is usually the run without hangup.
    let colours = COLOURS.into_iter().cycle().skip(runs.len() % 2);
    runs.iter()
        .zip(colours)
        .map(|(run, colour)| PlotLine { label: &run.label, colour, stretches: Vec::new() })
        .collect()
}

impl Axis {
    /// At most six round steps that reach `max`.
    fn up_to(max: f64) -> Self {
        let max = if max > 1e-3 { max.min(1e15) } else { 1.0 };
        let power = 10f64.powf((max / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|n| n * power)
            .into_iter()
            .find(|step| step * 6.0 >= max)
            .unwrap_or(10.0 * power);
        let (steps, decimals) = ((max / step).ceil(), (-step.log10()).ceil().max(0.0) as usize);
        let ticks =
            (0..=steps as u32).map(|n| f64::from(n) * step).map(|at| (at, format!("{at:.decimals$}")));
        Self { end: steps * step, ticks: ticks.collect() }
    }
}

impl Plot<'_> {
    fn svg(&self) -> String {
        let (width, title, floor) = (self.width, markup(&self.title), HEIGHT - BOTTOM);
        let y_axis = Axis::up_to(
            self.lines
                .iter()
                .flat_map(|line| line.stretches.iter().flatten())
                .fold(0.0, |max, point| point.1.max(max)),
        );
        let x = |value: f64| LEFT + value / self.x.end * (width - LEFT - RIGHT);
        let y = |value: f64| floor - value / y_axis.end * (floor - TOP);
        let text = |x: f64, y: f64, anchor: &str, words: &str| {
            format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, markup(words))
        };
        let mut parts = vec![
            format!(
                r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {HEIGHT}" width="{width}" role="img" aria-label="{title}" font-family="system-ui, sans-serif" font-size="12" fill="#4a5058">"##
            ),
            r##"<rect width="100%" height="100%" fill="#fff"/>"##.into(),
            format!(
                r##"<text x="12" y="20" font-size="14" font-weight="600" fill="#1b1f24">{title}</text>"##
            ),
        ];
        for (index, (from, to, name)) in self.bands.iter().enumerate() {
            let (left, span, fill) = (x(*from), x(*to) - x(*from), ["#f1f3f5", "#fff"][index % 2]);
            parts.push(format!(
                r#"<rect x="{left:.1}" y="{}" width="{span:.1}" height="{}" fill="{fill}"><title>{}</title></rect>"#,
                TOP - 18.0,
                floor - TOP + 18.0,
                markup(name),
            ));
            if span > name.chars().count() as f64 * CHARACTER {
                parts.push(text(left + span / 2.0, TOP - 5.0, "middle", name));
            }
        }
        for (at, label) in &y_axis.ticks {
            parts.push(format!(r##"<path d="M{LEFT} {:.1}H{}" stroke="#d8dce0"/>"##, y(*at), width - RIGHT));
            parts.push(text(LEFT - 8.0, y(*at) + 4.0, "end", label));
        }
        for (at, label) in self.x.ticks.iter().filter(|(at, _)| *at <= self.x.end) {
            parts.push(text(x(*at), floor + 17.0, "middle", label));
        }
        parts.push(text(x(self.x.end / 2.0), HEIGHT - 9.0, "middle", self.x_title));
        let mut legend = 12.0;
        for PlotLine { label, colour, stretches } in &self.lines {
            let stroke = format!(r#"fill="none" stroke="{colour}" stroke-width="2" stroke-linejoin="round""#);
            let mut last = None;
            for stretch in stretches.iter().filter(|stretch| !stretch.is_empty()) {
                let mut path: Vec<_> =
                    stretch.iter().map(|point| format!("{:.1},{:.1}", x(point.0), y(point.1))).collect();
                parts.push(format!(r#"<polyline points="{}" {stroke}/>"#, path.join(" ")));
                if let Some(from) = last {
                    parts.push(format!(r#"<path d="M{from} {}" {stroke} stroke-dasharray="2 3"/>"#, path[0]));
                }
                last = path.pop();
            }
            parts.push(format!(r#"<path d="M{legend} 35h18" {stroke}/>"#));
            parts.push(text(legend + 24.0, 39.0, "start", label));
            legend += 56.0 + label.chars().count() as f64 * CHARACTER;
        }
        parts.join("\n") + "\n</svg>\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_have_a_few_round_ticks_whatever_the_data() {
        let labels = |max| Axis::up_to(max).ticks.into_iter().map(|(_, label)| label).collect::<Vec<_>>();
        assert_eq!(labels(43.0), ["0", "10", "20", "30", "40", "50"]);
        assert_eq!(labels(0.7), ["0.0", "0.2", "0.4", "0.6", "0.8"]);
        for max in [0.0, -5.0, 1e-300, 1e300, f64::NAN, f64::INFINITY] {
            assert!((2..=7).contains(&labels(max).len()), "{max}");
        }
    }
}
