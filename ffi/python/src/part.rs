//! What a subscript, a reshape or a bitcast makes of an array, as regions.

use std::ops::Range;

use bufferry::{ArrayShape, PrimitiveType, Region, Shape};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyEllipsis, PyInt, PySlice, PyTuple};

use crate::error::{Failure, Result};

/// A negative step becomes a list of indices, which takes memory for each.
const MOST_REVERSED: usize = 1 << 20;

/// A part of a leaf. Subscripts are folded into one window, so a slice of a slice costs no more than the first.
#[derive(Clone)]
pub struct Part {
    /// Each is within the one before. The first `fixed` give the array that the axes pick from.
    pub regions: Vec<Region>,
    fixed: usize,
    axes: Vec<Axis>,
    /// On each axis of the leaf, a range that has all of its indices.
    bounds: Vec<Range<usize>>,
    pub element: PrimitiveType,
    /// As Python sees them.
    pub dimensions: Vec<usize>,
}

#[derive(Clone)]
struct Axis {
    /// Its size before anything was picked.
    size: usize,
    picked: Picked,
    /// An integer picked its one index. A region keeps such an axis, and Python does not.
    is_dropped: bool,
}

#[derive(Clone)]
enum Picked {
    Range { start: usize, len: usize, step: isize },
    List(Vec<usize>),
}

impl Picked {
    fn len(&self) -> usize {
        match self {
            Self::Range { len, .. } => *len,
            Self::List(indices) => indices.len(),
        }
    }

    fn get(&self, index: usize) -> usize {
        match self {
            Self::Range { start, step, .. } => start.wrapping_add_signed(index as isize * step),
            Self::List(indices) => indices[index],
        }
    }

    fn indices(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).map(|index| self.get(index))
    }

    fn bounds(&self) -> Range<usize> {
        let ends = match self {
            Self::Range { len: len @ 1.., .. } => &[self.get(0), self.get(len - 1)][..],
            Self::Range { .. } => &[],
            Self::List(indices) => indices,
        };
        ends.iter().min().zip(ends.iter().max()).map_or(0..0, |(&first, &last)| first..last + 1)
    }

    /// What `inner` picks of these.
    fn then(&self, inner: &Self) -> Self {
        match (self, inner) {
            _ if inner.len() <= 1 => {
                let start = inner.indices().next().map_or(0, |index| self.get(index));
                Self::Range { start, len: inner.len(), step: 1 }
            }
            (Self::Range { step: outer, .. }, &Self::Range { start, len, step }) => {
                Self::Range { start: self.get(start), len, step: outer * step }
            }
            _ => Self::List(inner.indices().map(|index| self.get(index)).collect()),
        }
    }
}

impl Part {
    pub fn all(array: &ArrayShape) -> Self {
        let whole = |&size| Axis {
            size,
            picked: Picked::Range { start: 0, len: size, step: 1 },
            is_dropped: false,
        };
        let (axes, dimensions) =
            (array.dimensions().iter().map(whole).collect(), array.dimensions().to_vec());
        let bounds = array.dimensions().iter().map(|&size| 0..size).collect();
        Self {
            regions: Vec::new(),
            fixed: 0,
            axes,
            bounds,
            element: array.element_type(),
            dimensions,
        }
    }

    /// All of the array of this `shape` that a reshape or a bitcast makes of it.
    pub fn recast(mut self, region: Region, shape: &Shape) -> Self {
        // One that follows another takes its place, so that a loop does not lengthen the list.
        match self.regions.len() {
            len @ 1.. if len == self.fixed => self.regions[len - 1] = Region::bitcast(shape),
            _ => self.regions.push(region),
        }
        let whole = Self::all(shape.as_array().expect("a region is an array"));
        Self { fixed: self.regions.len(), regions: self.regions, bounds: self.bounds, ..whole }
    }

    /// What its integers alone pick, with all of every other axis.
    pub fn integers_only(mut self) -> Self {
        for axis in self.axes.iter_mut().filter(|axis| !axis.is_dropped) {
            axis.picked = Picked::Range { start: 0, len: axis.size, step: 1 };
        }
        self.make_regions();
        self
    }

    /// Picks of its axes what `other` picks of those that it keeps, which have the same sizes.
    pub fn picked_as(mut self, other: &Self) -> Self {
        self.axes = other.axes.iter().filter(|axis| !axis.is_dropped).cloned().collect();
        self.make_regions();
        self
    }

    /// A quick test. Two parts of one leaf that fail it may still share no byte.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        self.bounds
            .iter()
            .zip(&other.bounds)
            .any(|(ours, theirs)| ours.end <= theirs.start || theirs.end <= ours.start)
    }

    /// A range that has all of its elements, if those of its leaf are numbered in row-major order.
    pub fn span(&self, leaf: &[usize]) -> Range<usize> {
        if self.bounds.iter().any(Range::is_empty) {
            return 0..0;
        }
        let (first, last) =
            self.bounds.iter().zip(leaf).fold((0, 0), |(first, last), (axis, size)| {
                (first * size + axis.start, last * size + axis.end - 1)
            });
        first..last + 1
    }

    /// For each axis of the region, whether Python sees it.
    pub fn kept_axes(&self) -> impl Iterator<Item = bool> {
        self.axes.iter().map(|axis| !axis.is_dropped)
    }

    /// Whether a list or a negative step picked some axis.
    pub fn has_lists(&self) -> bool {
        self.axes.iter().any(|axis| !matches!(axis.picked, Picked::Range { step: 1.., .. }))
    }

    pub fn region_dimensions(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.picked.len()).collect()
    }

    /// `self[key]`, by NumPy's rules.
    pub fn index(mut self, key: &Bound<'_, PyAny>) -> Result<Self> {
        let items: Vec<_> =
            key.cast::<PyTuple>().map_or_else(|_| vec![key.clone()], |all| all.iter().collect());
        let ellipses = items.iter().filter(|item| item.is_instance_of::<PyEllipsis>()).count();
        let (rank, given) = (self.dimensions.len(), items.len() - ellipses);
        if ellipses > 1 {
            return Err(PyIndexError::new_err("an index can have only one ellipsis").into());
        }
        if given > rank {
            return Err(PyIndexError::new_err(format!(
                "{given} indices are too many for {rank} dimensions"
            ))
            .into());
        }

        let mut axes = self.axes.iter_mut().filter(|axis| !axis.is_dropped).enumerate();
        let (mut lists, mut numeric) = (Vec::new(), Vec::new());
        for (place, item) in items.iter().enumerate() {
            if item.is_instance_of::<PyEllipsis>() {
                axes.by_ref().take(rank - given).for_each(drop);
                continue;
            }
            let (number, axis) = axes.next().expect("the indices were counted");
            let (picked, is_dropped) = parse(item, number, axis.picked.len())?;
            if let Picked::List(_) = picked {
                numeric.push(place);
                lists.push(place);
            } else if is_dropped {
                numeric.push(place);
            }
            (axis.picked, axis.is_dropped) = (axis.picked.then(&picked), is_dropped);
        }
        // NumPy pairs two lists, and moves a list's axis to the front if a slice parts it from an integer.
        let is_apart = numeric.windows(2).any(|pair| pair[1] > pair[0] + 1);
        if lists.len() > 1 || (lists.len() == 1 && is_apart) {
            return Err(PyIndexError::new_err(
                "an index can have one list, with any integers next to it; index twice for more",
            )
            .into());
        }
        let is_too_long = |axis: &Axis| matches!(axis.picked, Picked::Range { len, step: ..0, .. } if len > MOST_REVERSED);
        if self.axes.iter().any(is_too_long) {
            return Err(Failure::unsupported(format!(
                "a negative step can pick at most {MOST_REVERSED} indices"
            )));
        }
        self.make_regions();
        Ok(self)
    }

    fn make_regions(&mut self) {
        self.regions.truncate(self.fixed);
        if self.fixed == 0 {
            self.bounds = self.axes.iter().map(|axis| axis.picked.bounds()).collect();
        }
        let (mut starts, mut sizes, mut steps, mut lists) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (number, Axis { size, picked, .. }) in self.axes.iter().enumerate() {
            let (start, len, step) = match *picked {
                Picked::Range { start, len, step: step @ 1.. } => (start, len, step.unsigned_abs()),
                _ => {
                    lists.push(Region::indices(number, Vec::from_iter(picked.indices())));
                    (0, *size, 1)
                }
            };
            starts.push(start);
            sizes.push(len);
            steps.push(step);
        }
        if !sizes.iter().eq(self.axes.iter().map(|axis| &axis.size)) {
            self.regions.push(Region::window(starts, sizes, steps));
        }
        self.regions.append(&mut lists);
        let kept = self.axes.iter().filter(|axis| !axis.is_dropped);
        self.dimensions = kept.map(|axis| axis.picked.len()).collect();
    }
}

/// What one item of a subscript picks of an axis, and whether it drops that axis.
fn parse(item: &Bound<'_, PyAny>, axis: usize, size: usize) -> Result<(Picked, bool)> {
    if let Ok(slice) = item.cast::<PySlice>() {
        let range = slice.indices(size as isize)?;
        let start = range.start.max(0).unsigned_abs();
        return Ok((Picked::Range { start, len: range.slicelength, step: range.step }, false));
    }
    let resolve = |index: i128| {
        let from_start = if index < 0 { index + size as i128 } else { index };
        usize::try_from(from_start).ok().filter(|&index| index < size).ok_or_else(|| {
            PyIndexError::new_err(format!(
                "index {index} is out of bounds for axis {axis} with size {size}"
            ))
        })
    };
    if item.is_exact_instance_of::<PyInt>() {
        return Ok((Picked::Range { start: resolve(item.extract()?)?, len: 1, step: 1 }, true));
    }
    let numbers = item.py().import("numpy")?.call_method1("asarray", (item,))?;
    let numbers = numbers.cast::<PyUntypedArray>().map_err(PyErr::from)?;
    let is_integer = matches!(numbers.dtype().kind(), b'i' | b'u') || numbers.is_empty();
    if !is_integer || numbers.ndim() > 1 {
        return Err(PyTypeError::new_err(format!(
            "an index is an integer, a slice, an ellipsis or a flat list of integers, and not this {}",
            item.get_type().name()?
        ))
        .into());
    }
    let indices: Vec<i128> = numbers.call_method0("ravel")?.call_method0("tolist")?.extract()?;
    let indices = indices.into_iter().map(resolve).collect::<PyResult<Vec<_>>>()?;
    Ok(match numbers.ndim() {
        0 => (Picked::Range { start: indices[0], len: 1, step: 1 }, true),
        _ => (Picked::List(indices), false),
    })
}
