//! The picture of latency and bandwidth against size, in SVG.

use std::io::{self, Write};
use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;
use symheap_core::base::Bytes;

use crate::output_file::Format;

pub const FORMAT: Format = Format { option: "--plot", signature: " PEs, on the host\n</text>" };

/// The size of one chart in pixels.
const SIZE: (u32, u32) = (600, 400);
const FONT: &str = "sans-serif";
/// These are from Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(0, 0, 0),
];

pub struct Curve {
    pub name: String,
    /// Each is a size in bytes and a time in microseconds.
    pub points: Vec<(usize, f64)>,
}

/// Two charts side by side.
pub struct Panel {
    pub title: String,
    pub curves: Vec<Curve>,
}

struct Measure {
    name: &'static str,
    unit: &'static str,
    /// Computes the measure from bytes and microseconds.
    value: fn(f64, f64) -> f64,
    /// Only the bandwidth chart has a legend, since its rising curves leave a corner free.
    has_legend: bool,
}

const MEASURES: [Measure; 2] = [
    Measure {
        name: "Latency",
        unit: "microseconds",
        value: |_, microseconds| microseconds,
        has_legend: false,
    },
    Measure {
        name: "Bandwidth",
        unit: "GB/s",
        value: |bytes, microseconds| bytes / microseconds / 1e3,
        has_legend: true,
    },
];

type Drawn = Result<(), DrawingAreaErrorKind<io::Error>>;

pub fn write(out: &mut dyn Write, panels: &[Panel]) -> io::Result<()> {
    let mut text = String::new();
    draw(&mut text, panels).map_err(io::Error::other)?;
    out.write_all(text.as_bytes())
}

fn draw(text: &mut String, panels: &[Panel]) -> Drawn {
    let size = (MEASURES.len() as u32 * SIZE.0, panels.len() as u32 * SIZE.1);
    let whole = SVGBackend::with_string(text, size).into_drawing_area();
    whole.fill(&WHITE)?;
    let charts = panels.iter().flat_map(|panel| MEASURES.map(|measure| (panel, measure)));
    for (area, (panel, measure)) in
        whole.split_evenly((panels.len(), MEASURES.len())).iter().zip(charts)
    {
        chart(area, panel, measure)?;
    }
    whole.present()
}

fn extent(values: impl Iterator<Item = f64>) -> Range<f64> {
    values.fold(f64::MAX..0.0, |all, value| all.start.min(value)..all.end.max(value))
}

fn chart(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel, measure: Measure) -> Drawn {
    let points = |curve: &Curve| -> Vec<_> {
        // A clock may not have ticked, and a logarithmic axis has no 0.
        let timed = curve.points.iter().filter(|(_, time)| *time > 0.0);
        timed.map(|&(bytes, time)| (bytes as f64, (measure.value)(bytes as f64, time))).collect()
    };
    let all = || panel.curves.iter().flat_map(points);
    let (sizes, values) = (extent(all().map(|(x, _)| x)), extent(all().map(|(_, y)| y)));
    let ticks = std::iter::successors(Some(sizes.start), |size| Some(16.0 * size));
    let ticks = ticks.take_while(|&size| size <= sizes.end).collect();
    let decades = 10f64.powf(values.start.log10().floor())..10f64.powf(values.end.log10().ceil());

    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}: {}", measure.name, panel.title), (FONT, 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(68)
        .build_cartesian_2d(
            (sizes.start / 1.5..sizes.end * 1.5).log_scale().with_key_points(ticks),
            decades.log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_desc("size of one PE's part")
        .x_label_formatter(&|&size| Bytes(size as u128).to_string().replace(".0", ""))
        .y_desc(measure.unit)
        // As `f32`, a power of ten has no stray digits.
        .y_label_formatter(&|&value| (value as f32).to_string())
        .draw()?;
    for (curve, colour) in panel.curves.iter().zip(COLOURS.into_iter().cycle()) {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(curve), style).point_size(3))?
            .label(&curve.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    if !measure.has_legend {
        return Ok(());
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .label_font((FONT, 15))
        .background_style(WHITE.mix(0.8))
        .draw()
}
