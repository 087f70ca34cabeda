//! Formats and writes the lines that kernels print.

use std::collections::HashMap;
use std::fmt::{self, Debug, Display, Formatter, LowerExp, UpperExp};
use std::io::Write;

use symheap_device::abi::{DataType, PrintedHeader, PrintedKind, REQUEST_DATA};
use symheap_device::{Number, for_dtype};

use crate::pe::Posted;

/// What has arrived of the unfinished lines, by their ids.
#[derive(Default)]
pub struct Lines(HashMap<usize, Vec<u8>>);

impl Lines {
    /// Takes a piece of a line, and writes the line if that was the last.
    pub fn add(&mut self, request: &Posted) {
        let [id, len, is_last, ..] = request.words;
        let mut line = self.0.remove(&id).unwrap_or_default();
        // SAFETY: the request has that much data, which its thread leaves alone until it is released.
        line.extend(unsafe {
            std::slice::from_raw_parts(request.data() as *const u8, len.min(REQUEST_DATA))
        });
        if is_last == 0 {
            self.0.insert(id, line);
            return;
        }
        let (mut text, mut rest) = (String::new(), &line[..]);
        while let Some(value) = next_value(&mut rest) {
            text += &value;
        }
        // As in C, a closed output does not end the job.
        let _ = std::io::stdout().write_all((text + "\n").as_bytes());
    }
}

/// Takes a value from the start of `line`, and formats it.
fn next_value(line: &mut &[u8]) -> Option<String> {
    let header: PrintedHeader =
        bytemuck::pod_read_unaligned(line.split_off(..size_of::<PrintedHeader>())?);
    let format = String::from_utf8_lossy(line.split_off(..header.format.into())?);
    let (kind, bytes) =
        (PrintedKind::from_code(header.kind.into())?, line.split_off(..header.bytes as usize)?);
    // The compiler has checked the syntax: [[fill]align][sign][#][0][width][.precision][style]
    let (fill, rest) = format.split_at(format.rfind(['<', '^', '>']).map_or(0, |at| at + 1));
    let (flags, style) =
        rest.split_at(rest.find(|c: char| c.is_alphabetic() || c == '?').unwrap_or(rest.len()));
    let (width, precision) = flags.split_once('.').unwrap_or((flags, ""));
    let width = width.trim_start_matches(['+', '-', '#']);
    let has_zeros = width.starts_with('0') && kind == PrintedKind::Number;
    let width = width.parse().unwrap_or(0);

    let (value, zeros) = (Value { kind, bytes, style }, if has_zeros { width } else { 0 });
    macro_rules! with_flags {
        ($($flags:literal if $pattern:pat),*) => {
            match ((flags.contains('+'), flags.contains('#')), precision.parse::<usize>()) {$(
                ($pattern, Ok(digits)) => format!(concat!("{0:", $flags, "01$.2$}"), value, zeros, digits),
                ($pattern, Err(_)) => format!(concat!("{0:", $flags, "01$}"), value, zeros),
            )*}
        };
    }
    let text = with_flags!("" if (false, false), "+" if (true, false), "#" if (false, true), "+#" if (true, true));

    let missing = width.saturating_sub(text.chars().count());
    let mut letters = fill.chars().rev();
    let before = match letters.next().unwrap_or(if kind == PrintedKind::Number { '>' } else { '<' })
    {
        '<' => 0,
        '^' => missing / 2,
        _ => missing,
    };
    let fill = letters.next().unwrap_or(' ').to_string();
    Some(fill.repeat(before) + &text + &fill.repeat(missing - before))
}

struct Value<'a> {
    kind: PrintedKind,
    bytes: &'a [u8],
    /// The letters that choose a formatting trait, such as `x`.
    style: &'a str,
}

impl Value<'_> {
    fn plain(&self, value: &(impl Display + Debug), f: &mut Formatter) -> fmt::Result {
        if self.style.is_empty() { Display::fmt(value, f) } else { Debug::fmt(value, f) }
    }

    fn number(&self, f: &mut Formatter) -> fmt::Result {
        let [word, dtype]: [u64; 2] = bytemuck::pod_read_unaligned(self.bytes);
        let dtype = DataType::from_code(dtype as u32).ok_or(fmt::Error)?;
        let is_integer = (dtype as u32) < DataType::F16 as u32;
        match self.style.trim_end_matches('?') {
            "x" if is_integer || self.style == "x" => fmt::LowerHex::fmt(&word, f),
            "X" if is_integer || self.style == "X" => fmt::UpperHex::fmt(&word, f),
            "o" => fmt::Octal::fmt(&word, f),
            "b" => fmt::Binary::fmt(&word, f),
            "e" => for_dtype!(dtype, |T| LowerExp::fmt(&T::from_word(word), f)),
            "E" => for_dtype!(dtype, |T| UpperExp::fmt(&T::from_word(word), f)),
            _ => for_dtype!(dtype, |T| self.plain(&T::from_word(word), f)),
        }
    }
}

impl Display for Value<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.kind {
            PrintedKind::Number => self.number(f),
            PrintedKind::Bool => self.plain(&(self.bytes != [0]), f),
            PrintedKind::Char => {
                let letter = char::from_u32(bytemuck::pod_read_unaligned(self.bytes));
                self.plain(&letter.unwrap_or_default(), f)
            }
            PrintedKind::Text => self.plain(&String::from_utf8_lossy(self.bytes), f),
        }
    }
}
