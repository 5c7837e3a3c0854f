//! A device layout as arithmetic on indices. It is exact for every layout, and slow.

use smallvec::SmallVec;

use crate::{Layout, TileDimension};

/// An index variable. The first ones are the array's dimensions; tiles derive the rest.
type Var = usize;

/// How a tile derives new variables from ones that it consumes.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// `whole = major * extent(minor) + minor`, for a `*`.
    Fold { major: Var, minor: Var, whole: Var },
    /// `whole = outer * extent(inner) + inner`. Values past the extent of `whole` are padding.
    Split { whole: Var, outer: Var, inner: Var },
}

/// The steps from a logical index to a *slot*: a position on the device, counted in elements.
#[derive(Debug, Default)]
pub struct Tiling {
    pub extents: SmallVec<[usize; 4]>,
    pub steps: Vec<Step>,
    /// The variables that are left, major first. A slot is the row-major index over them.
    pub physical: SmallVec<[Var; 4]>,
    /// The number of slots, with the padding of tiles but not of the tail.
    pub slots: usize,
}

impl Tiling {
    /// The steps for an array that is not empty. `None` if its slots overflow, which no valid shape's do.
    pub fn new(dimensions: &[usize], layout: &Layout) -> Option<Self> {
        let mut tiling = Self {
            extents: SmallVec::from_slice(dimensions),
            physical: layout.minor_to_major().iter().rev().copied().collect(),
            ..Self::default()
        };
        layout.tiles().iter().try_for_each(|tile| tiling.apply(tile.dimensions()))?;
        let mut extents = tiling.physical.iter().map(|&var| tiling.extents[var]);
        Some(Self { slots: extents.try_fold(1, usize::checked_mul)?, ..tiling })
    }

    fn apply(&mut self, tile: &[TileDimension]) -> Option<()> {
        while self.physical.len() < tile.len() {
            let missing = self.var(1);
            self.physical.insert(0, missing);
        }
        let covered: Vec<Var> = self.physical.drain(self.physical.len() - tile.len()..).collect();
        let mut inners = Vec::new();
        let mut folding = None::<Var>;
        for (mut whole, entry) in covered.into_iter().zip(tile) {
            if let Some(major) = folding.take() {
                let minor = whole;
                whole = self.var(self.extents[major].checked_mul(self.extents[minor])?);
                self.steps.push(Step::Fold { major, minor, whole });
            }
            match *entry {
                TileDimension::Combine => folding = Some(whole),
                TileDimension::Size(size) => {
                    let outer = self.var(self.extents[whole].div_ceil(size));
                    let inner = self.var(size);
                    self.steps.push(Step::Split { whole, outer, inner });
                    self.physical.push(outer);
                    inners.push(inner);
                }
            }
        }
        self.physical.extend(inners);
        Some(())
    }

    fn var(&mut self, extent: usize) -> Var {
        self.extents.push(extent);
        self.extents.len() - 1
    }

    /// The slot of an index that is in range.
    pub fn slot_of(&self, index: impl Iterator<Item = usize>) -> usize {
        self.evaluate(index, |value, size| value % size)
    }

    /// A slot that no index up to `last`, dimension by dimension, lies beyond.
    pub fn slot_bound(&self, last: impl Iterator<Item = usize>) -> usize {
        self.evaluate(last, |value, size| value.min(size - 1))
    }

    fn evaluate(
        &self,
        index: impl Iterator<Item = usize>,
        inner_part: impl Fn(usize, usize) -> usize,
    ) -> usize {
        let mut values: SmallVec<[usize; 16]> = index.collect();
        values.resize(self.extents.len(), 0);
        for &step in &self.steps {
            match step {
                Step::Fold { major, minor, whole } => {
                    values[whole] = values[major] * self.extents[minor] + values[minor];
                }
                Step::Split { whole, outer, inner } => {
                    values[outer] = values[whole] / self.extents[inner];
                    values[inner] = inner_part(values[whole], self.extents[inner]);
                }
            }
        }
        self.physical.iter().fold(0, |slot, &var| slot * self.extents[var] + values[var])
    }

    /// Calls `visit` for each of `slots` in turn: with values that start with its logical index,
    /// or with `None` if it is padding.
    pub fn for_each_index(
        &self,
        slots: std::ops::Range<usize>,
        mut visit: impl FnMut(usize, Option<&[usize]>),
    ) {
        let mut values = vec![0; self.extents.len()];
        let mut rest = slots.start;
        for &var in self.physical.iter().rev() {
            (rest, values[var]) = (rest / self.extents[var], rest % self.extents[var]);
        }
        for slot in slots {
            let is_element = self.undo_steps(&mut values);
            visit(slot, is_element.then_some(&values));
            for &var in self.physical.iter().rev() {
                values[var] += 1;
                if values[var] < self.extents[var] {
                    break;
                }
                values[var] = 0;
            }
        }
    }

    /// Derives every variable from the physical ones, or returns `false` at padding.
    #[inline]
    fn undo_steps(&self, values: &mut [usize]) -> bool {
        self.steps.iter().rev().all(|&step| match step {
            Step::Fold { major, minor, whole } => {
                values[major] = values[whole] / self.extents[minor];
                values[minor] = values[whole] % self.extents[minor];
                true
            }
            Step::Split { whole, outer, inner } => {
                values[whole] = values[outer] * self.extents[inner] + values[inner];
                values[whole] < self.extents[whole]
            }
        })
    }
}
