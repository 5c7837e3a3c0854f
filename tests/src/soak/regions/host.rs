//! The host's side of a region's transfer: a literal or a region of one, of any order, perhaps of another type.

use std::sync::Arc;

use bufferry::{
    ArrayShape, BufferView, BufferViewMut, Destination, Layout, Literal, OwnedLiteral,
    PrimitiveType, Result, Shape, Source, Transfer, TransferManager,
};
use fastrand::Rng;

use super::array;
use super::place::{Access, Place, grown};
use super::value::{Value, compare};
use crate::soak::faults::Since;
use crate::soak::transfers::pinned_literal;
use crate::soak::{Checked, Tally};

/// The host memory that a soak must meet.
pub const KINDS: &[&str] = &[REGION, CAST, PINNED];
const REGION: &str = "region of a literal";
const CAST: &str = "cast between host and device";
const PINNED: &str = "region in a pinned literal's transfer";

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Borrowed,
    Owned,
    Pinned,
}

pub struct Host {
    /// All of the literal. A download must leave the rest of it alone.
    pub whole: Value,
    place: Place,
    pub memory: Memory,
    /// The element type on the device.
    other: PrimitiveType,
}

impl Host {
    /// For a transfer that makes this use of the host's memory.
    pub fn draw(device: &ArrayShape, access: Access, random: &mut Rng, now: &Since) -> Self {
        let (element, sizes) =
            (array::draw_kin(device.element_type(), random), device.dimensions());
        if random.bool() {
            return Self::dense(element, device, random, now);
        }
        let whole = array::draw_dense(element, &grown(sizes, random), random);
        let place = Place::whole(&whole).fit(sizes, access, random);
        Self::new(&whole, place, device, random, now)
    }

    /// All of a literal.
    pub fn dense(
        element: PrimitiveType,
        device: &ArrayShape,
        random: &mut Rng,
        now: &Since,
    ) -> Self {
        let whole = array::draw_dense(element, device.dimensions(), random);
        Self::new(&whole, Place::whole(&whole), device, random, now)
    }

    /// All of a literal whose axes lie the other way round, in the widest type that can be cast.
    pub fn reversed(device: &ArrayShape, random: &mut Rng, now: &Since) -> Self {
        let own = device.element_type();
        let element = if array::FLOATS.contains(&own) { PrimitiveType::F32 } else { own };
        let order = Vec::from_iter(device.layout().minor_to_major().iter().copied().rev());
        let whole = array::array(element, device.dimensions(), Layout::new(order));
        Self::new(&whole, Place::whole(&whole), device, random, now)
    }

    fn new(
        whole: &ArrayShape,
        place: Place,
        device: &ArrayShape,
        random: &mut Rng,
        now: &Since,
    ) -> Self {
        let memory = [Memory::Borrowed, Memory::Owned, Memory::Pinned][random.usize(..3)];
        Self { whole: Value::draw(whole, random, now), place, memory, other: device.element_type() }
    }

    pub fn count(&self, tally: &mut Tally) {
        tally.count(REGION, (!self.place.regions.is_empty()).into());
        tally.count(CAST, self.casts().into());
        tally.count(PINNED, (self.memory == Memory::Pinned).into());
    }

    pub fn casts(&self) -> bool {
        self.other != self.whole.array.element_type()
    }

    pub fn shape(&self) -> Shape {
        self.whole.array.clone().into()
    }

    /// What an upload sends.
    pub fn value(&self) -> Value {
        Value::gather(&self.place, &self.whole.bytes, self.whole.history.clone())
    }

    pub fn literal(&self, manager: &TransferManager) -> Checked<OwnedLiteral> {
        let mut literal = match self.memory {
            Memory::Pinned => pinned_literal(manager, &self.shape(), &self.whole.history.since)?,
            _ => OwnedLiteral::zeroed(&self.shape())?,
        };
        literal.leaves_mut().for_each(|leaf| leaf.into_bytes().copy_from_slice(&self.whole.bytes));
        Ok(literal)
    }

    pub fn upload(
        &self,
        manager: &TransferManager,
        to: BufferViewMut<'_>,
    ) -> Checked<Result<Transfer>> {
        // The copy is freed as soon as the call returns.
        let lent = self.whole.bytes.clone();
        let source: Source<'_> = match self.memory {
            Memory::Borrowed => Literal::from_bytes(&self.shape(), [&lent[..]])?.into(),
            Memory::Owned => self.literal(manager)?.into(),
            Memory::Pinned => Arc::new(self.literal(manager)?).into(),
        };
        let source = self.place.regions.iter().try_fold(source, Source::region)?;
        Ok(manager.to_device_into(if self.casts() { source.cast(self.other) } else { source }, to))
    }

    /// Starts a download into a literal that the transfer owns.
    pub fn download(
        &self,
        manager: &TransferManager,
        from: BufferView<'_>,
    ) -> Checked<Transfer<OwnedLiteral>> {
        Ok(manager.download(from, self.destination(self.literal(manager)?.into())))
    }

    /// Downloads in the way that its memory says, and checks the result.
    pub fn expect(
        &self,
        manager: &TransferManager,
        from: BufferView<'_>,
        expected: &Value,
    ) -> Checked {
        if self.memory != Memory::Borrowed {
            return self.check(self.download(manager, from)?.wait(), expected);
        }
        let mut literal = self.literal(manager)?;
        let done = manager.download(from, self.destination((&mut literal).into())).wait();
        self.check(done.map(|()| literal), expected)
    }

    fn destination<'a, T>(&self, to: Destination<'a, T>) -> Destination<'a, T> {
        let to = self.place.regions.iter().fold(to, Destination::region);
        if self.casts() { to.cast(self.whole.array.element_type()) } else { to }
    }

    pub fn check(&self, download: Result<OwnedLiteral>, expected: &Value) -> Checked {
        let Some(literal) = expected.history.check(download)? else { return Ok(()) };
        self.check_bytes(literal.leaves().next().ok_or("a literal has no leaf")?.bytes(), expected)
    }

    pub fn check_bytes(&self, got: &[u8], expected: &Value) -> Checked {
        let mut bytes = self.whole.bytes.clone();
        expected.scatter(&self.place, &mut bytes);
        let (place, whole) = (&self.place, &self.whole.array);
        compare(got, &bytes)
            .map_err(|it| format!("{it} in a {whole}, after a download to {place}").into())
    }
}
