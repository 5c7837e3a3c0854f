//! How an array is cut into shards, and whether shards fit together.

use bufferry_shape::{ArrayShape, Region, Shape};

use crate::{Error, Result};

/// How a [`DeviceGroup`](crate::DeviceGroup) spreads a value over its devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharding {
    /// Each device has a range of this axis of a static array, in the group's order. Axis 0 gives them rows of a
    /// matrix, and axis 1 columns.
    ///
    /// New buffers are cut as by NumPy's `array_split`, so 7 rows on 3 devices are 3, 2 and 2. Buffers that exist
    /// may have any lengths that add up.
    Split(usize),
    /// Each device has all of it. It may be a tuple, or dynamic.
    Replicated,
}

/// The slices of an array for `count` new shards, which is at least 1.
pub(super) fn even_slices(whole: &Shape, axis: usize, count: usize) -> Result<Vec<Region>> {
    let len = splittable(whole, axis)?.dimensions()[axis];
    Ok(slices(axis, (0..count).map(|shard| len / count + usize::from(shard < len % count))))
}

/// The slices of an array that these shards hold.
pub(super) fn slices_for(whole: &Shape, axis: usize, shards: &[&Shape]) -> Result<Vec<Region>> {
    let dimensions = splittable(whole, axis)?.dimensions();
    let (joined, slices) = join(shards, axis)?;
    if joined.dimensions() != dimensions {
        return Err(Error::InvalidUse(format!(
            "the shards add up to {} along axis {axis}, but the host's array is {}",
            Shape::from(joined).brief(),
            whole.brief()
        )));
    }
    Ok(slices)
}

/// The array that at least one shard make up, in the first one's dimension order, and the slice of it that each is.
pub(in crate::api) fn join(shards: &[&Shape], axis: usize) -> Result<(ArrayShape, Vec<Region>)> {
    let first = shards[0].to_host_shape();
    let first = splittable(&first, axis)?;
    let length = |(number, shard): (usize, &&Shape)| {
        let array = splittable(shard, axis)?;
        let mut sizes = array.dimensions().iter().zip(first.dimensions()).enumerate();
        let fits = array.element_type() == first.element_type()
            && array.rank() == first.rank()
            && sizes.all(|(at, (ours, theirs))| at == axis || ours == theirs);
        if fits { Ok(array.dimensions()[axis]) } else { Err(misfit(shards, number, Some(axis))) }
    };
    let lengths = shards.iter().enumerate().map(length).collect::<Result<Vec<_>>>()?;
    let mut dimensions = first.dimensions().to_vec();
    dimensions[axis] = lengths.iter().copied().fold(0, usize::saturating_add);
    let joined = ArrayShape::new(first.element_type(), dimensions)?;
    Ok((joined.with_layout(first.layout().clone())?, slices(axis, lengths)))
}

/// Refuses shards that cannot all be the same value.
pub(super) fn check_replicas(shards: &[&Shape]) -> Result<()> {
    let differs = shards.iter().position(|shard| shard.check_compatible(shards[0]).is_err());
    differs.map_or(Ok(()), |number| Err(misfit(shards, number, None)))
}

fn slices(axis: usize, lengths: impl IntoIterator<Item = usize>) -> Vec<Region> {
    let next = |end: &mut usize, len| {
        let start = std::mem::replace(end, *end + len);
        Some(Region::slice(axis, start..*end))
    };
    lengths.into_iter().scan(0, next).collect()
}

fn splittable(shape: &Shape, axis: usize) -> Result<&ArrayShape> {
    let reason = match shape.as_array() {
        None => "it is not an array",
        Some(array) if axis >= array.rank() => "it has no such axis",
        Some(array) if !array.is_static() => "it is dynamic",
        Some(array) => return Ok(array),
    };
    Err(Error::InvalidUse(format!("{} cannot be split along axis {axis}: {reason}", shape.brief())))
}

fn misfit(shards: &[&Shape], number: usize, axis: Option<usize>) -> Error {
    let rule = match axis {
        Some(axis) => format!("shards may differ only in layout and along axis {axis}"),
        None => "replicas may differ only in layout".into(),
    };
    let (shard, first) = (shards[number].brief(), shards[0].brief());
    Error::InvalidUse(format!("shard {number} is {shard} and shard 0 is {first}; {rule}"))
}
