//! Which bytes hold an element of fewer than 8 bits. Any other would lose bits when it is packed or stored.

use std::ops::Range;

use bufferry_shape::{ArrayShape, PrimitiveType};

use crate::positions::Positions;
use crate::{Leaf, LeafError, Literal, LiteralError};

/// The bytes that are at most `most` once `bias` has been added. Vectors test that in two instructions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowed {
    pub bias: u8,
    pub most: u8,
}

impl Allowed {
    /// The element's bits with zeros above them, as XLA and ml_dtypes have them, or a sign-extended integer.
    /// `None` for a type of whole bytes.
    pub fn bytes(stored: PrimitiveType) -> Option<Self> {
        Self::values(stored).map(|Self { bias, most }| Self { bias, most: most + bias })
    }

    /// Only the bytes that are the element's value.
    pub fn values(stored: PrimitiveType) -> Option<Self> {
        use PrimitiveType::{S1, S2, S4};
        let count = 1u8.checked_shl(stored.bit_width())?;
        let bias = if matches!(stored, S1 | S2 | S4) { count / 2 } else { 0 };
        Some(Self { bias, most: count - 1 })
    }

    /// It does not stop early, so that it compiles to vectors.
    pub fn holds(self, bytes: &[u8]) -> bool {
        bytes.iter().fold(0, |most, byte| byte.wrapping_add(self.bias).max(most)) <= self.most
    }

    /// Names the first element within the leaf's dynamic sizes that is not allowed. It reads no gap.
    pub fn check(self, array: &ArrayShape, leaf: &Leaf<'_>) -> Result<(), LeafError> {
        if leaf.strides().is_none() && self.holds(leaf.bytes()) {
            return Ok(());
        }
        let (positions, memory) = (Positions::of(array, leaf)?, leaf.as_raw());
        let read = |run: Range<usize>| {
            assert!(
                run.start < run.end && run.end <= memory.len(),
                "the leaf does not fit its shape"
            );
            // SAFETY: these are elements, which the leaf lends.
            unsafe {
                std::slice::from_raw_parts(memory.cast::<u8>().add(run.start).as_ptr(), run.len())
            }
        };
        let length = positions.sizes().last().copied().unwrap_or(1);
        for (number, row) in positions.rows().enumerate() {
            if row.contiguous().is_some_and(|run| self.holds(read(run))) {
                continue;
            }
            let mut elements = (number * length..).zip(row.elements().map(read));
            if let Some((number, byte)) = elements.find(|(_, byte)| !self.holds(byte)) {
                return Err(LeafError::ElementOutOfRange {
                    element: positions.index_of(number),
                    value: if self.bias > 0 {
                        i16::from(byte[0] as i8)
                    } else {
                        i16::from(byte[0])
                    },
                    element_type: array.element_type(),
                });
            }
        }
        Ok(())
    }
}

impl Leaf<'_> {
    /// Checks that each element within the dynamic sizes fits its bits. `array` is the leaf's in its literal.
    #[doc(hidden)]
    pub fn check_values(&self, array: &ArrayShape) -> Result<(), LeafError> {
        Allowed::bytes(array.element_type()).map_or(Ok(()), |allowed| allowed.check(array, self))
    }
}

impl Literal<'_> {
    /// Checks the dynamic sizes, and then that each element within them fits its bits.
    #[cfg(any(feature = "file", feature = "proto", feature = "serde"))]
    pub(crate) fn check_values(&self) -> Result<(), LiteralError> {
        self.check_dynamic_sizes()?;
        self.check_elements(Allowed::bytes)
    }

    #[inline]
    pub(crate) fn check_elements(
        &self,
        allowed: fn(PrimitiveType) -> Option<Allowed>,
    ) -> Result<(), LiteralError> {
        if !self.shape.has_sub_byte_elements() {
            return Ok(());
        }
        for (position, (shape, leaf)) in self.shape.leaves().iter().zip(self.leaves()).enumerate() {
            if let Some(array) = shape.as_array()
                && let Some(allowed) = allowed(array.element_type())
            {
                allowed
                    .check(array, leaf)
                    .map_err(|cause| cause.at_position(&self.shape, position))?;
            }
        }
        Ok(())
    }
}
