//! What a transform means, in plain code that shares neither the kernel's plan nor its arithmetic.

use super::format::Format;
use super::{Float, Loop, Transform, Unit};

/// # Safety
/// The CPU can address all that the transform names, which is valid and free of conflicting use.
pub(crate) unsafe fn run(transform: &Transform) {
    let loops: Vec<_> = transform.loops.iter().copied().filter(|each| each.count != 1).collect();
    for &[from, to] in &transform.blocks {
        let from = transform.from.shifted(from).as_ptr();
        // SAFETY: the caller's promise.
        unsafe { walk(transform.unit, &loops, from, transform.to.shifted(to).as_ptr()) };
    }
}

/// # Safety
/// As [`run`], for one block.
unsafe fn walk(unit: Unit, loops: &[Loop], from: *const u8, to: *mut u8) {
    // SAFETY: each unit lies in memory that the caller vouches for.
    unsafe {
        match (loops, unit) {
            ([each, inner @ ..], _) => {
                for at in 0..each.count as isize {
                    let from = from.wrapping_offset(at * each.from);
                    walk(unit, inner, from, to.wrapping_offset(at * each.to));
                }
            }
            ([], Unit::Bytes(len)) => to.copy_from_nonoverlapping(from, len),
            ([], Unit::Cast { from: source, to: destination }) => {
                let mut bytes = [0; 4];
                from.copy_to_nonoverlapping(bytes.as_mut_ptr(), source.width());
                let bytes = cast(u32::from_le_bytes(bytes), source, destination).to_le_bytes();
                to.copy_from_nonoverlapping(bytes.as_ptr(), destination.width());
            }
        }
    }
}

fn cast(bits: u32, source: Float, destination: Float) -> u32 {
    use Float::{BF16, F16, F32};
    let [from, to] = [source, destination].map(Format::of);
    let sign = bits >> (8 * from.width - 1);
    let size = bits ^ sign << (8 * from.width - 1);
    let size = match (source, destination) {
        _ if source == destination => size,
        _ if size < from.limit => to.nearest(from.value(size)),
        _ if size == from.limit && size != from.nan => to.limit,
        // Only these keep a NaN's payload.
        (F16 | BF16, F32) => to.limit | (size - from.limit) << (to.mantissa - from.mantissa),
        (F32, F16) => to.limit | ((size - from.limit) >> (from.mantissa - to.mantissa)).max(1),
        _ => to.nan,
    };
    sign << (8 * to.width - 1) | size
}

impl Format {
    /// The gap between neighbouring numbers that have this exponent, as it is stored.
    fn step(self, exponent: u32) -> f64 {
        f64::from_bits(u64::from(1023 + exponent - self.bias - self.mantissa) << 52)
    }

    fn value(self, bits: u32) -> f64 {
        let exponent = (bits >> self.mantissa).max(1);
        f64::from(bits - ((exponent - 1) << self.mantissa)) * self.step(exponent)
    }

    fn nearest(self, value: f64) -> u32 {
        let exponent = ((value.to_bits() >> 52) as u32 + self.bias).saturating_sub(1023).max(1);
        let steps = (value / self.step(exponent)).round_ties_even() as u32;
        (((exponent - 1) << self.mantissa) + steps).min(self.limit)
    }
}
