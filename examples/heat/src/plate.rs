//! The plate on the host: its first state, the plain solver that checks the GPU's, and its picture.

use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::Path;

use symheap::ProgramResult;

use crate::Options;
use crate::kernels::LANES;

/// Temperatures from 0 to 1, in padded rows.
pub struct Plate {
    pub cells: Vec<f32>,
    pub width: usize,
    pub stride: usize,
}

impl Plate {
    /// The initial state of `rows`: a mild slope, with hot and cold discs and a hot top edge.
    pub fn initial(options: &Options, rows: Range<usize>) -> Self {
        const DISCS: [[f32; 4]; 4] = [
            [0.3, 0.35, 0.16, 1.0],
            [0.7, 0.62, 0.2, 0.85],
            [0.72, 0.22, 0.1, 0.0],
            [0.25, 0.78, 0.08, 1.0],
        ];
        let (width, stride) = (options.width, options.width.next_multiple_of(LANES));
        let mut cells = Vec::with_capacity(rows.len() * stride);
        for row in rows {
            cells.extend((0..stride).map(|column| {
                let (x, y) = (column as f32 / width as f32, row as f32 / options.height as f32);
                let disc = DISCS.iter().find(|[cx, cy, radius, _]| {
                    (x - cx).powi(2) + (y - cy).powi(2) < radius.powi(2)
                });
                if row == 0 { 1.0 } else { disc.map_or(0.3 - 0.2 * y + 0.05 * x, |disc| disc[3]) }
            }));
        }
        Self { cells, width, stride }
    }

    /// Solves one cell at a time. Returns the iterations that it ran, and the last residual.
    pub fn solve(&mut self, options: &Options) -> (u32, f32) {
        let (mut new, stride) = (self.cells.clone(), self.stride);
        for iteration in 1.. {
            for y in 1..options.height - 1 {
                let [above, here, below] =
                    [y - 1, y, y + 1].map(|y| &self.cells[y * stride..][..self.width]);
                for (x, cell) in new[y * stride + 1..][..self.width - 2].iter_mut().enumerate() {
                    *cell = 0.25 * (above[x + 1] + below[x + 1] + here[x] + here[x + 2]);
                }
            }
            std::mem::swap(&mut self.cells, &mut new);
            if iteration % options.interval == 0 || iteration == options.iterations {
                let residual =
                    self.cells.iter().zip(&new).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
                if residual <= options.tolerance || iteration == options.iterations {
                    return (iteration, residual);
                }
            }
        }
        unreachable!("the last iteration returns")
    }

    /// Writes a picture of at most 1024 pixels a side.
    pub fn write_png(&self, path: &Path) -> ProgramResult<()> {
        const COLOURS: [[f32; 3]; 5] = [
            [8., 8., 40.],
            [90., 20., 120.],
            [200., 55., 80.],
            [250., 145., 20.],
            [255., 250., 190.],
        ];
        let height = self.cells.len() / self.stride;
        let step = self.width.max(height).div_ceil(1024);
        let cells = self
            .cells
            .chunks(self.stride)
            .step_by(step)
            .flat_map(|row| row[..self.width].iter().step_by(step));
        let pixels = cells.flat_map(|heat| {
            let position = heat.clamp(0.0, 0.9999) * (COLOURS.len() - 1) as f32;
            let (low, high) = (COLOURS[position as usize], COLOURS[position as usize + 1]);
            [0, 1, 2].map(|i| (low[i] + (high[i] - low[i]) * position.fract()) as u8)
        });
        let file = File::create(path)
            .map_err(|cause| format!("cannot write {}: {cause}", path.display()))?;
        let mut encoder = png::Encoder::new(
            BufWriter::new(file),
            self.width.div_ceil(step) as u32,
            height.div_ceil(step) as u32,
        );
        encoder.set_color(png::ColorType::Rgb);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&pixels.collect::<Vec<_>>())?;
        Ok(writer.finish()?)
    }
}
