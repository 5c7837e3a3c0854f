//! Shows what a layout means: the sizes of each array, its padding, and where each element lands.
//!
//! ```text
//! cargo run --example layout -- 'bf16[4,8]{1,0:T(2,4)(2,1)}'
//! ```

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use bufferry::relayout::Plan;
use bufferry::{ArrayShape, Layout, ParseError, Shape, ShapeError};
use clap::Parser;

/// How much of a large array is shown.
const MAX_COLUMNS: usize = 16;
const MAX_ROWS: usize = 16;
const MAX_MATRICES: usize = 4;
/// How much of a line is quoted on each side of a mistake.
const CONTEXT_CHARS: usize = 40;

/// Shows the sizes of each array in a shape, and where each element lands on a device.
#[derive(Parser)]
struct Arguments {
    /// A shape in XLA's text, in quotes
    #[arg(default_value = "bf16[4,8]{1,0:T(2,4)(2,1)}")]
    shape: String,
}

fn main() -> ExitCode {
    let text = Arguments::parse().shape;
    let shape = match text.parse::<Shape>() {
        Ok(shape) => shape,
        Err(error) => {
            eprintln!("error: {error}\n{}", point_at(&text, &error));
            return ExitCode::FAILURE;
        }
    };
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match show(&mut io::stdout().lock(), &shape) {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// The text around the mistake, escaped, with a caret below it.
fn point_at(text: &str, error: &ParseError) -> String {
    let (before, after) = text.split_at(error.offset);
    let in_line = |c: &char| !matches!(c, '\n' | '\r');
    let before: Vec<_> = before.chars().rev().take_while(in_line).take(CONTEXT_CHARS).collect();
    let after = after.chars().take_while(in_line).take(CONTEXT_CHARS);
    let escape = |c: char| c.escape_debug();
    let before: String = before.into_iter().rev().flat_map(escape).collect();
    let after: String = after.flat_map(escape).collect();
    format!("  {before}{after}\n  {}^", " ".repeat(before.chars().count()))
}

fn show(out: &mut impl Write, shape: &Shape) -> Result<(), Box<dyn Error>> {
    if shape.is_tuple() {
        writeln!(out, "{}\n  leaves: {}", shape.brief(), shape.leaf_count())?;
    }
    for (index, leaf) in shape.subshapes().filter(|(_, subshape)| !subshape.is_tuple()) {
        if shape.is_tuple() {
            write!(out, "\n{index} ")?;
        }
        writeln!(out, "{leaf}")?;
        match (leaf.check_transferable(), leaf.as_array()) {
            (Err(ShapeError::Untransferable { reason, .. }), _) => {
                writeln!(out, "  no device holds this: {reason}")?;
            }
            (_, Some(array)) => {
                show_sizes(out, array)?;
                show_slots(out, array)?;
            }
            (_, None) => writeln!(out, "  no data")?,
        }
    }
    Ok(())
}

fn show_sizes(out: &mut impl Write, array: &ArrayShape) -> io::Result<()> {
    let (elements, slots) = (array.element_count(), array.padded_element_count());
    let share = 100.0 * (slots - elements) as f64 / slots.max(1) as f64;
    writeln!(out, "  elements:      {elements}")?;
    writeln!(out, "  device slots:  {slots} of {} bits", array.device_element_bits())?;
    writeln!(out, "  padding slots: {} ({share:.1}%)", slots - elements)?;
    writeln!(out, "  host bytes:    {}", array.host_byte_size())?;
    write!(out, "  device bytes:  {}", array.device_byte_size())?;
    if !array.is_static() {
        write!(out, " (the dynamic sizes start at byte {})", array.payload_byte_size())?;
    }
    writeln!(out)
}

/// Prints the slot of each element, as matrices over the last two dimensions.
fn show_slots(out: &mut impl Write, array: &ArrayShape) -> Result<(), Box<dyn Error>> {
    if array.element_count() == 0 {
        return Ok(());
    }
    let plan = Plan::new(&array.with_layout(Layout::row_major(array.rank()))?, None, array)?;
    let (outer, matrix) = array.dimensions().split_at(array.rank().saturating_sub(2));
    let columns = matrix.last().copied().unwrap_or(1);
    let rows = matrix.iter().product::<usize>() / columns;
    let matrices: usize = outer.iter().product();
    let width = (array.padded_element_count() - 1).to_string().len();

    writeln!(out, "\n  the slot of each element:")?;
    for number in 0..matrices.min(MAX_MATRICES) {
        if !outer.is_empty() {
            let index = nth_index(number, outer).into_iter().map(|i| format!("{i},"));
            writeln!(out, "  [{}:,:]", index.collect::<String>())?;
        }
        for row in 0..rows.min(MAX_ROWS) {
            write!(out, "   ")?;
            for column in 0..columns.min(MAX_COLUMNS) {
                let index = nth_index((number * rows + row) * columns + column, array.dimensions());
                write!(out, " {:width$}", plan.element_offset(&index).ok_or("no such element")?)?;
            }
            writeln!(out, "{}", if columns > MAX_COLUMNS { " ..." } else { "" })?;
        }
        if rows > MAX_ROWS {
            writeln!(out, "    ... {} more rows", rows - MAX_ROWS)?;
        }
    }
    if matrices > MAX_MATRICES {
        writeln!(out, "  ... {} more matrices", matrices - MAX_MATRICES)?;
    }
    Ok(())
}

/// The index that comes `position`th in row-major order.
fn nth_index(mut position: usize, dimensions: &[usize]) -> Vec<usize> {
    let mut index = vec![0; dimensions.len()];
    for (entry, size) in index.iter_mut().zip(dimensions).rev() {
        (*entry, position) = (position % size, position / size);
    }
    index
}
