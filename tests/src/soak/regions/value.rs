//! What a region holds, and what may have gone wrong with it.

use bufferry::relayout::{Plan, Workers};
use bufferry::{ArrayShape, Error, Result};
use fastrand::Rng;

use super::array::{self, all_indices, bits_of, is_packed};
use super::place::Place;
use crate::soak::Checked;
use crate::soak::faults::Since;
use crate::soak::model::Reasons;

/// How some bytes came to be.
#[derive(Clone, Debug)]
pub struct History {
    pub failure: Option<Reasons>,
    /// When the oldest value that went into them was made.
    pub since: Since,
}

impl History {
    pub fn good(since: &Since) -> Self {
        Self { failure: None, since: since.clone() }
    }

    /// That of bytes which depend on both.
    pub fn and(self, other: &Self) -> Self {
        let failure = self.failure.into_iter().chain(other.failure).reduce(Reasons::or);
        Self { failure, since: self.since.earlier(other.since.clone()) }
    }

    pub fn failing(self, reasons: Reasons) -> Self {
        Self { failure: Some(reasons), since: self.since.clone() }.and(&self)
    }

    /// Checks that work on these bytes had a reason to give `error`.
    pub fn explain(&self, error: &Error) -> Checked {
        match self.since.excuses(error) || self.failure.is_some_and(|it| it.allow(error)) {
            true => Ok(()),
            false => Err(format!("no byte of the region is a reason for: {error}").into()),
        }
    }

    /// Checks the outcome of work that read these bytes, or wrote them.
    pub fn check<T>(&self, outcome: Result<T>) -> Checked<Option<T>> {
        match (outcome, self.failure) {
            (Err(error), _) => self.explain(&error).map(|()| None),
            (Ok(value), None) => Ok(Some(value)),
            (Ok(_), Some(reasons)) => Err(format!("a success, in spite of {reasons:?}").into()),
        }
    }
}

/// An array, and its bytes in its own layout.
#[derive(Clone, Debug)]
pub struct Value {
    pub array: ArrayShape,
    pub bytes: Vec<u8>,
    pub history: History,
}

impl Value {
    /// Random elements, for an array without tiles.
    pub fn draw(array: &ArrayShape, random: &mut Rng, now: &Since) -> Self {
        let mut bytes = vec![0; array.device_byte_size()];
        random.fill(&mut bytes);
        if array.element_type().bit_width() < array.device_element_bits() {
            bytes.iter_mut().for_each(|byte| *byte %= 16);
        }
        Self { array: array.clone(), bytes, history: History::good(now) }
    }

    /// What `place` has of `leaf`.
    pub fn gather(place: &Place, leaf: &[u8], history: History) -> Self {
        let mut bytes = Vec::new();
        place.runs().iter().for_each(|run| bytes.extend_from_slice(&leaf[run.clone()]));
        Self { array: place.array.clone(), bytes, history }
    }

    /// Writes it to `place` of `leaf`, in that layout and type.
    pub fn scatter(&self, place: &Place, leaf: &mut [u8]) {
        let bytes = self.bytes_as(&place.array);
        let mut rest = &bytes[..];
        for run in place.runs() {
            leaf[run.clone()].copy_from_slice(rest.split_off(..run.len()).unwrap());
        }
    }

    /// What a region of this shape holds once it has been given this.
    pub fn held_as(&self, array: &ArrayShape) -> Self {
        Self { array: array.clone(), bytes: self.bytes_as(array), history: self.history.clone() }
    }

    /// The same elements in another layout, whose padding is zeros, and perhaps cast.
    fn bytes_as(&self, to: &ArrayShape) -> Vec<u8> {
        if self.array == *to || to.element_count() == 0 {
            return self.bytes.clone();
        }
        let indices = all_indices(to.dimensions());
        let [from_width, to_width] = [&self.array, to].map(|it| it.element_type().byte_width());
        let (mut elements, mut bytes) = (Vec::new(), vec![0; to.device_byte_size()]);
        let mask = if is_packed(&self.array) { 0xf } else { 0xff };
        for bit in bits_of(&self.array, &indices) {
            match &self.bytes[bit as usize / 8..][..from_width] {
                [byte] => elements.push(byte >> (bit % 8) & mask),
                element => elements.extend_from_slice(element),
            }
        }
        let elements = cast(elements, [&self.array, to]);
        for (bit, element) in bits_of(to, &indices).into_iter().zip(elements.chunks(to_width)) {
            match &mut bytes[bit as usize / 8..][..to_width] {
                [byte] => *byte |= element[0] << (bit % 8),
                slot => slot.copy_from_slice(element),
            }
        }
        bytes
    }
}

pub fn compare(got: &[u8], expected: &[u8]) -> Checked {
    if got == expected {
        return Ok(());
    }
    let byte = got.iter().zip(expected).take_while(|(got, expected)| got == expected).count();
    Err(format!("byte {byte} differs").into())
}

/// Rounding is held to its own reference elsewhere, so the CPU's engine casts this plain row.
fn cast(elements: Vec<u8>, arrays: [&ArrayShape; 2]) -> Vec<u8> {
    let [from, to] = arrays.map(|it| array::row(it.element_type(), it.element_count()));
    if from == to {
        return elements;
    }
    let mut cast = vec![0; to.device_byte_size()];
    let plan = Plan::casting(&from, None, &to).unwrap();
    plan.encode(&elements, 0..cast.len(), &mut cast, &Workers::serial()).unwrap();
    cast
}
