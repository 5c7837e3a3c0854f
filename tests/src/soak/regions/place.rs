//! Random regions, each with the bytes that it must have.

use std::ops::Range;
use std::sync::OnceLock;

use bufferry::{ArrayShape, BufferView, BufferViewMut, Layout, PrimitiveType, Region};
use fastrand::Rng;

use super::array::{self, all_indices, bits_of, is_packed, is_tiled, sums, tile_along};
use crate::soak::Checked;

/// The regions that a soak must meet.
pub const KINDS: &[&str] =
    &[BYTES, SLICE, WINDOW, INDICES, REPEATS, AT, STRIDED, RESHAPE, BITCAST, NESTED];
const BYTES: &str = "range of bytes";
const SLICE: &str = "slice";
const WINDOW: &str = "window with steps";
const INDICES: &str = "list of indices";
const REPEATS: &str = "repeated index";
const AT: &str = "array at an offset";
const STRIDED: &str = "array with strides";
const RESHAPE: &str = "reshape";
const BITCAST: &str = "bitcast";
const NESTED: &str = "region of a region";

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Access {
    Read,
    Write,
}

/// Some elements of an array that lies within a leaf.
#[derive(Clone, Debug)]
pub struct Place {
    /// The way to it from the leaf: perhaps a range, and then regions of regions.
    range: Option<Range<usize>>,
    pub regions: Vec<Region>,
    pub kinds: Vec<&'static str>,
    /// Its own shape, in no memory space.
    pub array: ArrayShape,
    parent: Parent,
    indices: Vec<Vec<usize>>,
    runs: OnceLock<Vec<Range<usize>>>,
}

#[derive(Clone, Debug)]
struct Parent {
    start: usize,
    array: ArrayShape,
    /// They replace the layout, and come with the bytes that they reach.
    strides: Option<(Vec<isize>, Range<usize>)>,
}

impl Place {
    pub fn whole(array: &ArrayShape) -> Self {
        Self {
            range: None,
            regions: Vec::new(),
            kinds: Vec::new(),
            array: array.clone(),
            parent: Parent { start: 0, array: array.clone(), strides: None },
            indices: all_indices(array.dimensions()),
            runs: OnceLock::new(),
        }
    }

    /// A range of a leaf's bytes.
    pub fn range(range: Range<usize>) -> Self {
        let mut place = Self::whole(&array::row(PrimitiveType::U8, range.len()));
        (place.parent.start, place.range, place.kinds) = (range.start, Some(range), vec![BYTES]);
        place
    }

    /// These of a leaf's bytes, in this order.
    pub fn bytes(offsets: Vec<usize>) -> Self {
        let all = Self::range(0..offsets.iter().max().map_or(0, |last| last + 1));
        all.picked(INDICES, Region::indices(0, &offsets), vec![offsets])
    }

    /// Any region of this one, which is one run of bytes.
    pub fn draw(&self, access: Access, random: &mut Rng) -> Self {
        let mut place = self.draw_base(random);
        if access == Access::Read && random.u8(..12) == 0 {
            place = place.draw_strided(random).unwrap_or(place);
        }
        for _ in 0..[0, 1, 1, 1, 1, 2][random.usize(..6)] {
            place = place.fit(&place.draw_sizes(random), access, random);
        }
        place
    }

    /// The same bytes or some of them, perhaps with another meaning.
    pub fn draw_base(&self, random: &mut Rng) -> Self {
        let (len, count) = (self.array.device_byte_size(), self.array.element_count());
        let element = array::draw_type(random);
        let base = match random.u8(..12) {
            0 if self.kinds.is_empty() => {
                let start = random.usize(..=len);
                Some(Self::range(start..random.usize(start..=len)))
            }
            1 | 2 => {
                let (rank, most) = (random.u32(1..=3), len / element.byte_width());
                let longest = (most as f64).powf(1.0 / f64::from(rank)) as usize + 1;
                let sizes = Vec::from_iter((0..rank).map(|_| random.usize(1..=longest)));
                self.draw_at(&array::draw_for_device(element, &sizes, random), random)
            }
            3 => {
                let array = array::row(PrimitiveType::U16, len / 2);
                let region = Region::bitcast(&array.clone().into());
                (len % 2 == 0).then(|| self.recast(BITCAST, region, 0, &array))
            }
            4 if self.array.layout().is_row_major() && !is_tiled(&self.array) => {
                // Packed rows stay whole bytes.
                let fits = |rows: &usize| count % (rows * 2) == 0;
                let rows = (2..8).step_by(2).rfind(fits);
                rows.map(|rows| {
                    let (sizes, bits) = ([rows, count / rows], self.array.layout());
                    let bits = bits.element_size_in_bits().unwrap_or(0);
                    let layout = Layout::row_major(2).with_element_size_in_bits(bits);
                    let array = array::array(self.array.element_type(), &sizes, layout);
                    self.recast(RESHAPE, Region::reshape(sizes), 0, &array)
                })
            }
            5 if self.kinds.is_empty() => {
                let rows = self.cut(&self.draw_sizes(random), Access::Write, random);
                let pair = array::draw_for_device(element, &[2], random);
                rows.is_one_run().then(|| rows.draw_at(&pair, random)).flatten()
            }
            _ => None,
        };
        base.filter(|base| base.parent.start % base.array.element_type().byte_width() == 0)
            .unwrap_or_else(|| self.clone())
    }

    /// A region of this one, which is one run of bytes, that a value of the shape `other` fits.
    pub fn draw_like(&self, other: &ArrayShape, access: Access, random: &mut Rng) -> Option<Self> {
        let (element, sizes) = (other.element_type(), other.dimensions());
        let (own, is_float) = (self.array.element_type(), |it| array::FLOATS.contains(&it));
        let has_room = self.array.rank() == other.rank()
            && self.array.dimensions().iter().zip(sizes).all(|(ours, theirs)| ours >= theirs);
        if has_room && (own == element || is_float(own) && is_float(element)) {
            return Some(self.fit(sizes, access, random));
        }
        let element = array::draw_kin(element, random);
        let tries = [grown(sizes, random), sizes.to_vec()];
        let parent = tries.iter().find_map(|sizes| {
            self.draw_at(&array::draw_for_device(element, sizes, random), random)
        })?;
        Some(parent.fit(sizes, access, random))
    }

    fn draw_at(&self, array: &ArrayShape, random: &mut Rng) -> Option<Self> {
        let (run, width) = (self.runs().first()?, array.element_type().byte_width());
        let last = run.end.checked_sub(array.device_byte_size())?;
        let offset =
            random.choice(run.start.div_ceil(width)..last / width + 1)? * width - run.start;
        Some(self.recast(AT, Region::at(offset, &array.clone().into()), offset, array))
    }

    fn draw_strided(&self, random: &mut Rng) -> Option<Self> {
        let (element, sizes) = (PrimitiveType::F32, [(); 2].map(|()| random.usize(1..20)));
        let array = array::draw_dense(element, &sizes, random);
        let strides = sizes.map(|_| [4, -4, 0, 7, 24, -80][random.usize(..6)]);
        let spans = [0, 1].map(|axis| (sizes[axis] as isize - 1) * strides[axis]);
        let below = spans.iter().map(|span| span.min(&0).unsigned_abs()).sum::<usize>();
        let len = spans.iter().map(|span| span.unsigned_abs()).sum::<usize>() + 4;
        let offset = below + random.usize(..=self.array.device_byte_size().checked_sub(len)?);
        let region = Region::strided(offset, &array.clone().into(), strides);
        let mut place = self.recast(STRIDED, region, offset, &array);
        let lowest = place.parent.start - below;
        place.parent.strides = Some((strides.into(), lowest..lowest + len));
        Some(place)
    }

    /// Sizes that a [`cut`](Self::cut) can have.
    pub fn draw_sizes(&self, random: &mut Rng) -> Vec<usize> {
        let (group, only) = (if is_packed(&self.array) { 2 } else { 1 }, random.bool());
        let chosen = random.usize(..self.array.rank());
        let size = |(axis, &size): (usize, &usize)| match random.u8(..40) {
            _ if size == 0 || only && axis != chosen => size,
            0 => 0,
            1..20 => random.usize(1..=(size / group).div_ceil(3)) * group,
            _ => random.usize(1..=size / group) * group,
        };
        self.array.dimensions().iter().enumerate().map(size).collect()
    }

    /// A region of these sizes, which may take several cuts.
    pub fn fit(&self, sizes: &[usize], access: Access, random: &mut Rng) -> Self {
        let mut place = self.clone();
        for axis in 0..sizes.len() {
            let mut next = place.array.dimensions().to_vec();
            if next[axis] != sizes[axis] && random.bool() {
                next[axis] = sizes[axis];
                place = place.cut(&next, access, random);
            }
        }
        let is_done = place.array.dimensions() == sizes && random.u8(..4) > 0;
        if is_done { place } else { place.cut(sizes, access, random) }
    }

    /// A region of these sizes that one [`Region`] names.
    pub fn cut(&self, sizes: &[usize], access: Access, random: &mut Rng) -> Self {
        let (own, minor) = (self.array.dimensions(), self.array.layout().minor_to_major()[0]);
        let is_paired = |axis| axis == minor && is_packed(&self.array);
        let cut = Vec::from_iter((0..own.len()).filter(|&axis| own[axis] != sizes[axis]));
        let axis = cut.first().copied().unwrap_or_else(|| random.usize(..own.len()));
        let (form, mut indices) =
            (if cut.len() > 1 { 0 } else { random.u8(..3) }, all_indices(own));

        if form == 2 && !is_paired(axis) {
            let list = &mut indices[axis];
            match random.bool() {
                true => random.shuffle(list),
                // Neighbours, which may travel as one.
                false => list.rotate_left(random.usize(..=own[axis])),
            }
            list.truncate(sizes[axis]);
            let repeats = access == Access::Read && list.len() > 1 && random.u8(..3) == 0;
            if repeats {
                list[random.usize(1..sizes[axis])] = list[0];
            }
            let region = Region::indices(axis, list);
            return self.picked(if repeats { REPEATS } else { INDICES }, region, indices);
        }
        let (mut starts, mut steps) = (Vec::new(), Vec::new());
        for (axis, (&own, &size)) in own.iter().zip(sizes).enumerate() {
            let has_steps = form == 0 && size > 1 && !is_paired(axis);
            let step = if has_steps { random.usize(1..=(own - 1) / (size - 1)) } else { 1 };
            let start = random.usize(..=own - (size * step).saturating_sub(step - 1));
            let start = if is_paired(axis) { start / 2 * 2 } else { start };
            indices[axis] = (start..).step_by(step).take(size).collect();
            starts.push(start);
            steps.push(step);
        }
        let region = match form {
            0 => Region::window(starts, sizes, &steps),
            _ => Region::slice(axis, starts[axis]..starts[axis] + sizes[axis]),
        };
        self.picked(
            if steps.iter().any(|step| *step > 1) { WINDOW } else { SLICE },
            region,
            indices,
        )
    }

    fn picked(&self, kind: &'static str, region: Region, inner: Vec<Vec<usize>>) -> Self {
        let through = |(outer, inner): (&Vec<usize>, Vec<usize>)| {
            Vec::from_iter(inner.into_iter().map(|position| outer[position]))
        };
        let indices = Vec::from_iter(self.indices.iter().zip(inner).map(through));
        let (whole, sizes) = (&self.parent.array, Vec::from_iter(indices.iter().map(Vec::len)));
        let keeps_tiles = indices.iter().enumerate().all(|(axis, indices)| {
            tile_along(whole, axis).is_none()
                || indices.iter().copied().eq(0..whole.dimensions()[axis])
        });
        let layout = whole.layout();
        let layout = if keeps_tiles { layout.clone() } else { layout.to_order_only() };
        let array = array::array(whole.element_type(), &sizes, layout);
        Self { array, indices, ..self.then(kind, region, self.parent.clone()) }
    }

    fn recast(
        &self,
        kind: &'static str,
        region: Region,
        offset: usize,
        array: &ArrayShape,
    ) -> Self {
        let start = self.runs().first().map_or(0, |run| run.start) + offset;
        self.then(kind, region, Parent { start, array: array.clone(), strides: None })
    }

    /// All of `parent`, one step further on.
    fn then(&self, kind: &'static str, region: Region, parent: Parent) -> Self {
        let nested = (!self.kinds.is_empty()).then_some(NESTED);
        let whole = Self::whole(&parent.array);
        Self {
            range: self.range.clone(),
            regions: self.regions.iter().cloned().chain([region]).collect(),
            kinds: self.kinds.iter().copied().chain([kind]).chain(nested).collect(),
            parent,
            ..whole
        }
    }

    fn is_one_run(&self) -> bool {
        self.runs().len() == 1 && is_tiled(&self.array) == is_tiled(&self.parent.array)
    }

    /// Its bytes in the leaf. One after another, they are an array of its shape, with the padding of whole tiles.
    pub fn runs(&self) -> &[Range<usize>] {
        self.runs.get_or_init(|| {
            let (parent, mut indices) = (&self.parent, self.indices.clone());
            if self.array.element_count() == 0 {
                return Vec::new();
            }
            if parent.strides.is_none() && indices == all_indices(parent.array.dimensions()) {
                let all = parent.start..parent.start + parent.array.device_byte_size();
                return vec![all];
            }
            for (axis, indices) in indices.iter_mut().enumerate() {
                let padded = tile_along(&self.array, axis).unwrap_or(1);
                indices.extend(indices.len()..indices.len().next_multiple_of(padded));
            }
            let in_parent = match &parent.strides {
                None => bits_of(&parent.array, &indices),
                Some((strides, _)) => sums(indices.iter().zip(strides).map(|(indices, stride)| {
                    indices.iter().map(|&index| index as isize * stride * 8).collect()
                })),
            };
            let sizes = Vec::from_iter(indices.iter().map(Vec::len));
            let unit = self.array.element_type().byte_width();
            let mut starts = vec![0; self.array.device_byte_size() / unit];
            for (own, theirs) in bits_of(&self.array, &all_indices(&sizes)).iter().zip(in_parent) {
                starts[*own as usize / 8 / unit] = parent.start.wrapping_add_signed(theirs / 8);
            }
            let runs = starts.chunk_by(|start, next| start + unit == *next);
            runs.map(|run| run[0]..run[0] + run.len() * unit).collect()
        })
    }

    pub fn offsets(&self) -> impl Iterator<Item = usize> + Clone {
        self.runs().iter().cloned().flatten()
    }

    /// The bytes whose order and failures it shares. Strides of its own count as all that they reach.
    pub fn footprint(&self) -> &[Range<usize>] {
        match &self.parent.strides {
            Some((_, reach)) if !self.runs().is_empty() => std::slice::from_ref(reach),
            _ => self.runs(),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let mut ours = vec![false; self.footprint().iter().map(|run| run.end).max().unwrap_or(0)];
        self.footprint().iter().for_each(|run| ours[run.clone()].fill(true));
        other.footprint().iter().cloned().flatten().any(|byte| ours.get(byte) == Some(&true))
    }

    /// The region that leads to it from the place that it was [cut](Self::cut) from.
    pub fn last(&self) -> &Region {
        self.regions.last().expect("it was cut")
    }

    pub fn view<'a>(&self, leaf: BufferView<'a>) -> Checked<BufferView<'a>> {
        let first = self.range.iter().try_fold(leaf, |view, range| view.bytes(range.clone()))?;
        let view = self.regions.iter().try_fold(first, |view, region| view.region(region))?;
        let array = view.shape().as_array().ok_or("a region is no array")?;
        let array = array.with_layout(array.layout().clone().with_memory_space(0))?;
        match array == self.array || self.runs().is_empty() && array.is_compatible(&self.array) {
            true => Ok(view),
            false => Err(format!("{self} is {array}").into()),
        }
    }

    pub fn view_mut<'a>(&self, leaf: BufferViewMut<'a>) -> Checked<BufferViewMut<'a>> {
        let first = self.range.iter().try_fold(leaf, |view, range| view.bytes(range.clone()))?;
        Ok(self.regions.iter().try_fold(first, BufferViewMut::region)?)
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the {} that is", self.array)?;
        self.regions.iter().rev().try_for_each(|region| write!(f, " {region} of"))?;
        self.range.iter().try_for_each(|range| write!(f, " the bytes {range:?} of"))?;
        f.write_str(" its leaf")
    }
}

/// The sizes of an array that has room for these, at least on one axis with steps.
pub fn grown(sizes: &[usize], random: &mut Rng) -> Vec<usize> {
    let mut grown = Vec::from_iter(sizes.iter().map(|size| size + random.usize(..2)));
    grown[random.usize(..sizes.len())] *= random.usize(1..=2);
    grown
}
