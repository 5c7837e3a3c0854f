//! Literals as XLA prints them.

mod float;

use std::fmt::{self, Display, Formatter};

use bufferry_shape::{ArrayShape, PrimitiveType, Shape};

use crate::element::canonical;
use crate::positions::Positions;
use crate::{Leaf, Literal, LiteralMut, OwnedLiteral};
use float::Format;

/// An array or a tuple with more entries than this is abridged.
const LONG: usize = 1000;
/// How many entries an abridged list keeps at each end.
const EDGE: usize = 3;
/// The entries after which abridged text ends, so that it is short for any rank and nesting.
const BUDGET: usize = 5000;

/// A literal and a way to print it as XLA does.
///
/// Unless [`full`](Self::full) is asked for, arrays and tuples of over 1,000 entries show only the
/// first and last three of each list, and the text ends after 5,000 entries. A literal's own
/// `Display` is this without options, or in full with `{:#}`.
///
/// ```
/// # use bufferry_literal::Literal;
/// let matrix = Literal::array(&[1.5f32, 2.0, 3.0, 4.0], [2, 2])?;
/// assert_eq!(matrix.to_string(), "f32[2,2] {\n  { 1.5, 2 },\n  { 3, 4 }\n}");
/// assert_eq!(matrix.display().one_line().to_string(), "f32[2,2] { { 1.5, 2 }, { 3, 4 } }");
///
/// let long: Vec<i32> = (0..2000).collect();
/// let long = Literal::array(&long, [2000])?;
/// assert_eq!(long.to_string(), "s32[2000] {0, 1, 2, ..., 1997, 1998, 1999}");
/// # Ok::<(), bufferry_literal::LiteralError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LiteralDisplay<'a> {
    literal: Literal<'a>,
    style: Style,
}

#[derive(Clone, Copy, Debug, Default)]
struct Style {
    full: bool,
    one_line: bool,
    with_layout: bool,
}

impl LiteralDisplay<'_> {
    /// Prints every element.
    #[doc(alias = "ToString")]
    pub fn full(mut self) -> Self {
        self.style.full = true;
        self
    }

    /// Prints no line breaks.
    #[doc(alias = "ToStringOneline")]
    pub fn one_line(mut self) -> Self {
        self.style.one_line = true;
        self
    }

    /// Prints each array's layout after its dimensions.
    #[doc(alias = "ToStringWithLayout")]
    pub fn with_layout(mut self) -> Self {
        self.style.with_layout = true;
        self
    }
}

impl Display for LiteralDisplay<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let style = Style { full: self.style.full || f.alternate(), ..self.style };
        let budget = if style.full { usize::MAX } else { BUDGET };
        Printer { f, style, budget }.node(&self.literal, &mut Vec::new())
    }
}

macro_rules! displays {
    ($($literal:ty => $view:path),*) => {$(
        impl $literal {
            /// XLA's text for this value, with options.
            pub fn display(&self) -> LiteralDisplay<'_> {
                LiteralDisplay { literal: $view(self), style: Style::default() }
            }
        }

        /// XLA's text, abridged if it is long. `{:#}` prints every element.
        impl Display for $literal {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                self.display().fmt(f)
            }
        }
    )*};
}

displays!(
    Literal<'_> => Literal::clone,
    LiteralMut<'_> => LiteralMut::as_literal,
    OwnedLiteral => OwnedLiteral::as_literal
);

struct Printer<'a, 'f> {
    f: &'a mut Formatter<'f>,
    style: Style,
    /// How many more entries may be printed.
    budget: usize,
}

/// The array that is being printed.
struct Elements<'a> {
    element_type: PrimitiveType,
    bytes: &'a [u8],
    positions: Positions,
    is_long: bool,
}

impl Printer<'_, '_> {
    fn line_break(&self) -> &'static str {
        if self.style.one_line { " " } else { "\n" }
    }

    fn node(&mut self, root: &Literal<'_>, index: &mut Vec<usize>) -> fmt::Result {
        let shape = root.shape().subshape(index).map_err(|_| fmt::Error)?;
        if let Some(array) = shape.as_array() {
            let position = root.shape().leaf_range(index).map_err(|_| fmt::Error)?.start;
            return self.array(shape, array, &root.leaves()[position]);
        }
        if !shape.is_tuple() {
            return self.f.write_str("token");
        }
        let (count, line_break) = (shape.children().len(), self.line_break());
        write!(self.f, "({line_break}")?;
        self.list(count, count > LONG, line_break, index, |this, index| this.node(root, index))?;
        write!(self.f, "{line_break})")
    }

    fn array(&mut self, shape: &Shape, array: &ArrayShape, leaf: &Leaf<'_>) -> fmt::Result {
        if self.style.with_layout {
            write!(self.f, "{shape}")?;
        } else {
            write!(self.f, "{}", shape.without_layout())?;
        }
        if let Some(sizes) = leaf.dynamic_sizes() {
            let sizes: Vec<_> = sizes.iter().map(i32::to_string).collect();
            write!(self.f, "({})", sizes.join(","))?;
        }
        self.f.write_str(" ")?;
        let positions = match Positions::of(array, leaf) {
            Ok(positions) => positions,
            Err(cause) => return write!(self.f, "<{cause}>"),
        };
        // An empty array still prints a pair of braces for each of its empty rows.
        let listed = positions.sizes().iter().take_while(|&&size| size > 0);
        let is_long = listed.fold(1usize, |entries, &size| entries.saturating_mul(size)) > LONG;
        let (element_type, bytes) = (array.element_type(), leaf.bytes());
        self.elements(&Elements { element_type, bytes, positions, is_long }, &mut Vec::new())
    }

    /// Prints the elements whose index starts with `index`.
    fn elements(&mut self, array: &Elements<'_>, index: &mut Vec<usize>) -> fmt::Result {
        let (rank, line_break) = (array.positions.sizes().len(), self.line_break());
        let Some(&size) = array.positions.sizes().get(index.len()) else {
            let range = array.positions.element(index).map_err(|_| fmt::Error)?;
            return write_element(self.f, array.element_type, &array.bytes[range], rank == 0);
        };
        let (gap, before_end) = if index.len() + 1 == rank {
            let indent = if rank > 1 && !self.style.one_line { "  " } else { "" };
            let margin = if rank > 1 && size > 1 { " " } else { "" };
            write!(self.f, "{indent}{{{margin}")?;
            (" ", margin)
        } else {
            match index.last() {
                Some(position) if rank > 3 => {
                    let line_break = if size > 0 { line_break } else { "" };
                    write!(self.f, "{{ /*i{}={position}*/{line_break}", index.len() - 1)?;
                }
                _ => write!(self.f, "{{{line_break}")?,
            }
            (line_break, line_break)
        };
        self.list(size, array.is_long, gap, index, |this, index| this.elements(array, index))?;
        write!(self.f, "{before_end}}}")
    }

    /// Prints `count` entries with a comma and `gap` between them, and `...` for those left out.
    /// Each entry sees its position at the end of `index`.
    fn list(
        &mut self,
        count: usize,
        is_long: bool,
        gap: &str,
        index: &mut Vec<usize>,
        mut entry: impl FnMut(&mut Self, &mut Vec<usize>) -> fmt::Result,
    ) -> fmt::Result {
        let skips_middle = is_long && !self.style.full && count > 2 * EDGE;
        let mut position = 0;
        while position < count {
            if position > 0 {
                write!(self.f, ",{gap}")?;
            }
            if self.budget == 0 {
                return self.f.write_str("...");
            }
            if skips_middle && position == EDGE {
                self.f.write_str("...")?;
                position = count - EDGE;
                continue;
            }
            self.budget -= 1;
            index.push(position);
            entry(self, index)?;
            index.pop();
            position += 1;
        }
        Ok(())
    }
}

fn write_element(
    f: &mut Formatter<'_>,
    element_type: PrimitiveType,
    bytes: &[u8],
    is_scalar: bool,
) -> fmt::Result {
    use PrimitiveType::{C64, C128, Pred, S1, S2, S4, S8, S16, S32, S64};
    let bits = |bytes: &[u8]| match *bytes {
        [byte] => u64::from(canonical(element_type, byte)),
        _ => bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)),
    };
    match (element_type, Format::of(element_type)) {
        (C64 | C128, Some(format)) => {
            let (real, imaginary) = bytes.split_at(bytes.len() / 2);
            f.write_str("(")?;
            format.write(f, bits(real))?;
            f.write_str(", ")?;
            format.write(f, bits(imaginary))?;
            f.write_str(")")
        }
        (_, Some(format)) => format.write(f, bits(bytes)),
        (Pred, _) if is_scalar => write!(f, "{}", bits(bytes) != 0),
        (S1 | S2 | S4 | S8 | S16 | S32 | S64, _) => {
            let unused = u64::BITS - element_type.bit_width();
            write!(f, "{}", (bits(bytes) << unused) as i64 >> unused)
        }
        _ => write!(f, "{}", bits(bytes)),
    }
}
