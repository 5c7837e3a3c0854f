//! A leaf that is used in parts, and what each of its bytes must hold.

use bufferry::{
    ArrayShape, BufferView, BufferViewMut, Literal, PrimitiveType, Shape, ShapedBuffer,
};
use fastrand::Rng;

use super::array;
use super::place::{Access, Place};
use super::value::{History, Value};
use crate::soak::faults::Since;
use crate::soak::{Checked, Difference};

/// The leaf lies between two small ones, which may share its slab.
pub struct Arena {
    pub side: usize,
    pub buffer: ShapedBuffer,
    pub space: u32,
    pub whole: Place,
    /// What both of its neighbours hold.
    pub guard: Value,
    bytes: Vec<u8>,
    /// For each byte, the position of its history.
    writers: Vec<usize>,
    histories: Vec<History>,
    /// For each byte, the strongest use by work that waits for one of the program's duties.
    parked: Vec<Option<Access>>,
}

pub const LEAF: [usize; 1] = [1];

impl Arena {
    pub fn shape(array: &ArrayShape, space: u32) -> Checked<Shape> {
        let leaves = [&guard(), array, &guard()]
            .map(|it| it.with_layout(it.layout().clone().with_memory_space(space)).unwrap());
        Ok(Shape::tuple(leaves.map(Shape::from))?)
    }

    /// For a buffer of that [shape](Self::shape) that holds zeros.
    pub fn new(side: usize, buffer: ShapedBuffer, array: &ArrayShape, now: &Since) -> Self {
        let (len, history) = (array.device_byte_size(), History::good(now));
        let first = buffer.shape().leaves()[0].as_array();
        Self {
            side,
            space: first.map_or(0, |array| array.layout().memory_space()),
            buffer,
            whole: Place::whole(array),
            guard: Value { array: guard(), bytes: vec![0; GUARD], history: history.clone() },
            bytes: vec![0; len],
            writers: vec![0; len],
            histories: vec![history],
            parked: vec![None; len],
        }
    }

    /// The value of the whole tuple, if the leaf holds `value`.
    pub fn tuple<'a>(guard: &'a Value, value: &'a Value) -> Checked<Literal<'a>> {
        let values = [guard, value, guard];
        let shape = Shape::tuple(values.map(|it| Shape::from(it.array.clone())))?;
        Ok(Literal::from_bytes(&shape, values.map(|it| &it.bytes[..]))?)
    }

    pub fn view(&self, place: &Place) -> Checked<BufferView<'_>> {
        place.view(self.buffer.view(LEAF)?)
    }

    pub fn view_mut(&mut self, place: &Place) -> Checked<BufferViewMut<'_>> {
        self.view(place)?;
        place.view_mut(self.buffer.view_mut(LEAF)?)
    }

    /// Says where a difference was found.
    pub fn blame(&self, place: &Place, difference: Difference) -> Difference {
        format!("in {place} in {}: {difference}", self.buffer.shape()).into()
    }

    pub fn read(&self, place: &Place) -> Value {
        Value::gather(place, &self.bytes, self.history(place))
    }

    pub fn history(&self, place: &Place) -> History {
        let mut is_there = vec![false; self.histories.len()];
        for run in place.footprint() {
            self.writers[run.clone()].iter().for_each(|&writer| is_there[writer] = true);
        }
        // An empty region has no writer, but work on it may still meet a fault.
        let first = History::good(&self.histories[0].since);
        let there = self.histories.iter().zip(is_there).filter(|(_, is_there)| *is_there);
        there.map(|(history, _)| history.clone()).reduce(|a, b| a.and(&b)).unwrap_or(first)
    }

    pub fn write(&mut self, place: &Place, value: &Value) {
        value.scatter(place, &mut self.bytes);
        self.set_history(place, value.history.clone());
    }

    pub fn set_history(&mut self, place: &Place, history: History) {
        place.runs().iter().for_each(|run| self.writers[run.clone()].fill(self.histories.len()));
        self.histories.push(history);
    }

    /// Lets any byte fail for a fault from that moment on.
    pub fn doubt(&mut self, since: &Since) {
        self.histories.iter_mut().for_each(|it| *it = History::good(since).and(it));
    }

    /// Whether such a use has to wait for a duty.
    pub fn is_parked(&self, place: &Place, access: Access) -> bool {
        let least = Some(if access == Access::Read { Access::Write } else { Access::Read });
        place.footprint().iter().any(|run| self.parked[run.clone()].iter().any(|it| *it >= least))
    }

    pub fn has_parked_work(&self) -> bool {
        self.parked.iter().any(Option::is_some)
    }

    pub fn park(&mut self, place: &Place, access: Access) {
        for run in place.footprint() {
            let weaker = self.parked[run.clone()].iter_mut().filter(|it| **it < Some(access));
            weaker.for_each(|it| *it = Some(access));
        }
    }

    pub fn unpark(&mut self) {
        self.parked.fill(None);
    }

    /// The bytes that can be read without a duty: those that hold a value, and those that have failed.
    pub fn settled_bytes(&self) -> (Vec<usize>, Vec<usize>) {
        let settled = (0..self.bytes.len()).filter(|&byte| self.parked[byte] < Some(Access::Write));
        settled.partition(|&byte| !self.has_failed(byte))
    }

    pub fn has_failed(&self, byte: usize) -> bool {
        self.histories[self.writers[byte]].failure.is_some()
    }

    pub fn draw_guard(random: &mut Rng, now: &Since) -> Value {
        Value::draw(&guard(), random, now)
    }
}

const GUARD: usize = 5;

fn guard() -> ArrayShape {
    array::row(PrimitiveType::U8, GUARD)
}
