//! The checks of a region that hold wherever its array lies.

use super::{Kind, Pick, Picks, Region, RegionProblem as Problem};
use crate::{ArrayShape, Layout, Shape};

/// A region that lies within its array.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "shared between our crates")]
pub enum Resolved<'a> {
    /// Elements of a static array.
    Picks(Picks),
    /// Bytes with a new meaning. The caller checks that the array is contiguous, and that the start is aligned.
    At { offset: usize, array: ArrayShape },
    /// The same, for a static array whose layout is only an order. It needs no alignment.
    Strided { offset: usize, array: ArrayShape, byte_strides: &'a [isize] },
}

impl Region {
    /// Checks the region against a shape. `byte_size` says how many bytes an array has where this one lies.
    #[doc(hidden)]
    pub fn resolve(
        &self,
        of: &Shape,
        byte_size: fn(&ArrayShape) -> usize,
    ) -> Result<Resolved<'_>, Problem> {
        let whole = of.as_array().ok_or(Problem::NotAnArray)?;
        let within = |start: i128, end: i128| match byte_size(whole) {
            len if start < 0 || end > len as i128 => Err(Problem::OutOfBytes { start, end, len }),
            _ => Ok(()),
        };
        match &self.0 {
            Kind::Slice { axis, range } => {
                let len = range.end.checked_sub(range.start).ok_or(Problem::Reversed)?;
                along(whole, *axis, |size| steps(*axis, size, range.start, len, 1))
            }
            Kind::Indices { axis, indices } => {
                along(whole, *axis, |size| match indices.iter().find(|index| **index >= size) {
                    Some(&index) => Err(Problem::OutOfBounds { axis: *axis, index, size }),
                    None => Ok(Pick::list(indices.clone())),
                })
            }
            Kind::Window { starts, sizes, steps: strides } => {
                [starts, sizes, strides].iter().try_for_each(|list| check_rank(list, whole))?;
                let axes = static_dimensions(whole)?.iter().enumerate();
                let pick =
                    |(axis, &size)| steps(axis, size, starts[axis], sizes[axis], strides[axis]);
                axes.map(pick).collect::<Result<_, _>>().map(Resolved::Picks)
            }
            Kind::At { offset, shape } => {
                let array = held_array(shape)?;
                within(*offset as i128, *offset as i128 + byte_size(&array) as i128)?;
                Ok(Resolved::At { offset: *offset, array })
            }
            Kind::Strided { offset, shape, byte_strides } => {
                let array = held_array(shape)?;
                static_dimensions(&array)?;
                check_rank(byte_strides, &array)?;
                if !array.layout().is_order_and_space_only() {
                    return Err(Problem::LayoutAttributes);
                }
                let (start, end) = reach(&array, byte_strides);
                within(*offset as i128 + start, *offset as i128 + end)?;
                Ok(Resolved::Strided { offset: *offset, array, byte_strides })
            }
            Kind::Reshape(dimensions) => {
                Ok(Resolved::At { offset: 0, array: reshape(whole, dimensions)? })
            }
            Kind::Bitcast(shape) => {
                let array = held_array(shape)?;
                match (byte_size(&array), byte_size(whole)) {
                    (wanted, actual) if wanted != actual => {
                        Err(Problem::ByteCount { wanted, actual })
                    }
                    _ => Ok(Resolved::At { offset: 0, array }),
                }
            }
        }
    }
}

fn static_dimensions(array: &ArrayShape) -> Result<&[usize], Problem> {
    array.is_static().then(|| array.dimensions()).ok_or(Problem::Dynamic)
}

fn held_array(shape: &Shape) -> Result<ArrayShape, Problem> {
    let array = shape.as_array().ok_or(Problem::NotAnArray)?;
    array.check_transferable()?;
    Ok(array.clone())
}

fn check_rank<T>(list: &[T], array: &ArrayShape) -> Result<(), Problem> {
    let (given, rank) = (list.len(), array.rank());
    if given == rank { Ok(()) } else { Err(Problem::Rank { given, rank }) }
}

/// All of `whole`, but for what `pick` makes of the size of one axis.
fn along(
    whole: &ArrayShape,
    axis: usize,
    pick: impl FnOnce(usize) -> Result<Pick, Problem>,
) -> Result<Resolved<'static>, Problem> {
    let sizes = static_dimensions(whole)?;
    let size = sizes.get(axis).ok_or(Problem::NoSuchAxis { axis, rank: sizes.len() })?;
    let mut picks: Picks = sizes.iter().copied().map(Pick::all).collect();
    picks[axis] = pick(*size)?;
    Ok(Resolved::Picks(picks))
}

fn steps(axis: usize, size: usize, start: usize, len: usize, step: usize) -> Result<Pick, Problem> {
    if step == 0 {
        return Err(Problem::ZeroStep { axis });
    }
    // An empty range may start at the end.
    let index = start.saturating_add(len.saturating_sub(1).saturating_mul(step));
    if index > size || index == size && len > 0 {
        return Err(Problem::OutOfBounds { axis, index, size });
    }
    Ok(Pick::steps(start, len, step))
}

/// The lowest byte of any element and one past the highest, counted from the first element.
fn reach(array: &ArrayShape, byte_strides: &[isize]) -> (i128, i128) {
    if array.element_count() == 0 {
        return (0, 0);
    }
    // The steps sum to less than the element count, so this stays below 2^127.
    let axes = array.dimensions().iter().zip(byte_strides);
    let distances = axes.map(|(&size, &stride)| (size - 1) as i128 * stride as i128);
    let first = (0, array.element_type().byte_width() as i128);
    distances.fold(first, |(start, end), distance| (start + distance.min(0), end + distance.max(0)))
}

fn reshape(whole: &ArrayShape, dimensions: &[usize]) -> Result<ArrayShape, Problem> {
    let (sizes, layout) = (static_dimensions(whole)?, whole.layout());
    let array = ArrayShape::new(whole.element_type(), dimensions)?;
    let (wanted, actual) = (array.element_count(), whole.element_count());
    if wanted != actual {
        return Err(Problem::ElementCount { wanted, actual });
    }
    // An axis of one element may lie anywhere.
    let order = layout.minor_to_major().iter().rev().filter(|&&axis| sizes[axis] > 1);
    if !layout.tiles().is_empty() || !order.is_sorted() {
        return Err(Problem::NotRowMajor);
    }
    let layout = Layout::row_major(array.rank())
        .with_element_size_in_bits(layout.element_size_in_bits().unwrap_or(0))
        .with_tail_padding_alignment(layout.tail_padding_alignment())
        .with_memory_space(layout.memory_space());
    Ok(array.with_layout(layout)?)
}
