//! Host memory: the caller's, described by structs, and the library's, behind a handle.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};

use bufferry::{
    ArrayShape, Leaf, LeafMut, Literal, LiteralError, LiteralMut, OwnedLiteral, PrimitiveType,
    Shape, Strides,
};

use super::arguments::{array, array_mut, check_array, required};
use super::call::{call, create, free};
use super::element::{cast_type, refuse_cast};
use super::error::{Failure, Result};
use super::versioned::Versioned;
use super::{BufferryError, BufferryManager, BufferryRegion, BufferryShape};

/// The host memory of one leaf, at any alignment.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryLeaf {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The lowest byte. An upload only reads it. It may be null if `size` is 0.
    pub data: *mut c_void,
    /// The bytes at `data`. Without strides, that is exactly the array's `host_bytes`, or 0 for a token.
    pub size: usize,
    /// The bytes between neighbours in each dimension, or null if the array is dense in its shape's order.
    /// They may be negative. Only in a source may they be zero, or make elements overlap.
    pub byte_strides: *const isize,
    /// With strides, the offset from `data` of the element whose indices are all 0.
    pub origin: usize,
    /// The current size of every dimension of a dynamic array, which a download writes. Null for any other leaf.
    pub dynamic_sizes: *mut i32,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryLeaf {}

/// A value in host memory. A call reads this struct and all that it points to before it returns; only a leaf's
/// `data` and `dynamic_sizes` are ever used later. No two leaves of a destination may share an element.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryLiteral {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// Its shape, with no tiles or padding.
    pub shape: *const BufferryShape,
    /// One for each of the shape's leaves.
    pub leaves: *const BufferryLeaf,
    /// How many there are.
    pub leaf_count: usize,
    /// To transfer only a part of an array: a region of it, a region of that region, and so on.
    pub regions: *const BufferryRegion,
    /// How many there are.
    pub region_count: usize,
    /// Zero, or in a source, a `BufferryType` to cast to on the way, rounding to nearest even. Casts are among `F32`,
    /// `F16`, `BF16`, `F8E4M3FN` and `F8E5M2`. New memory gets the type for each leaf that has one of those. In memory
    /// that exists, each leaf has either this type or its source's.
    pub cast: i64,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryLiteral {}

impl BufferryLiteral {
    /// The literal, and the type to cast it to.
    ///
    /// # Safety
    /// `literal` follows the header's rules, and nothing writes its elements or sizes during `'a`. The result is
    /// only transferred, unless nothing writes the gaps between its elements either.
    pub(super) unsafe fn source<'a>(
        literal: *const Self,
    ) -> Result<(Literal<'a>, Option<PrimitiveType>)> {
        // SAFETY: the caller's promise covers every pointer in the literal.
        unsafe {
            let given = Self::read(literal, "literal")?;
            let (shape, leaves) = given.leaves()?;
            let leaves = leaves.map(|leaf| {
                let Lent { bytes, strides, sizes, .. } = leaf?;
                let mut made = Leaf::from_raw(bytes);
                if !sizes.is_null() {
                    made =
                        made.with_dynamic_sizes(array(sizes.cast(), sizes.len(), "dynamic_sizes")?);
                }
                Ok(strides.into_iter().fold(made, Leaf::with_strides))
            });
            let whole = Literal::from_leaves(shape, leaves.collect::<Result<Vec<_>>>()?)?;
            let regions = BufferryRegion::list(given.regions, given.region_count, "literal")?;
            let part = regions.iter().try_fold(whole, |literal, region| literal.region(region))?;
            Ok((part, cast_type(given.cast, "literal")?))
        }
    }

    /// # Safety
    /// `literal` follows the header's rules, and nothing else uses its elements or sizes during `'a`. The result is
    /// only transferred.
    pub(super) unsafe fn destination<'a>(literal: *const Self) -> Result<LiteralMut<'a>> {
        // SAFETY: the caller's promise covers every pointer in the literal.
        unsafe {
            let given = Self::read(literal, "literal")?;
            refuse_cast(cast_type(given.cast, "literal")?, "literal")?;
            let (shape, leaves) = given.leaves()?;
            if shape.leaf_count() > 1 || !shape.is_static() {
                check_disjoint(leaves.clone())?;
            }
            let leaves = leaves.map(|leaf| {
                let Lent { bytes, strides, sizes, .. } = leaf?;
                let mut made = LeafMut::from_raw(bytes);
                if !sizes.is_null() {
                    made = made.with_dynamic_sizes(array_mut(
                        sizes.cast(),
                        sizes.len(),
                        "dynamic_sizes",
                    )?);
                }
                Ok(strides.into_iter().fold(made, LeafMut::with_strides))
            });
            let whole = LiteralMut::from_leaves(shape, leaves.collect::<Result<Vec<_>>>()?)?;
            let regions = BufferryRegion::list(given.regions, given.region_count, "literal")?;
            Ok(regions.iter().try_fold(whole, LiteralMut::region)?)
        }
    }

    /// # Safety
    /// It follows the header's rules, and its shape and its leaves' structs last for `'s`.
    unsafe fn leaves<'s>(
        self,
    ) -> Result<(&'s Shape, impl Iterator<Item = Result<Lent<'s>>> + Clone)> {
        let Self { shape, leaves: mut next, leaf_count, .. } = self;
        // SAFETY: the caller's promise.
        let shape = &required(unsafe { shape.as_ref() }, "literal.shape")?.0;
        if leaf_count != shape.leaf_count() {
            return Err(LiteralError::LeafCount { shape: shape.clone(), given: leaf_count }.into());
        }
        let leaves = shape.leaves().iter().enumerate().map(move |(position, leaf_shape)| {
            // SAFETY: there are this many leaves, and each starts where the one before says that it ends.
            let leaf = unsafe { BufferryLeaf::read(next, format_args!("leaves[{position}]")) }?;
            next = next.wrapping_byte_add(leaf.struct_size);
            let rank = leaf_shape.as_array().map_or(0, ArrayShape::rank);
            let strides = (!leaf.byte_strides.is_null()).then(|| {
                // SAFETY: the header asks for one stride for each dimension.
                let strides = unsafe { array(leaf.byte_strides, rank, "byte_strides") };
                strides.map(|strides| Strides::new(leaf.origin, strides))
            });
            let data = leaf.data.cast::<u8>();
            if leaf.size > 0 {
                check_array(data, leaf.size, format_args!("leaves[{position}].data"))?;
            }
            let data = NonNull::new(data).unwrap_or(NonNull::dangling());
            Ok(Lent {
                array: leaf_shape.as_array(),
                bytes: NonNull::slice_from_raw_parts(data, leaf.size),
                strides: strides.transpose()?,
                sizes: ptr::slice_from_raw_parts_mut(leaf.dynamic_sizes, rank),
            })
        });
        Ok((shape, leaves))
    }
}

/// A [`BufferryLeaf`] as it has been read. It holds no references, since leaves may lie in each other's gaps.
struct Lent<'s> {
    array: Option<&'s ArrayShape>,
    bytes: NonNull<[u8]>,
    strides: Option<Strides>,
    sizes: *mut [i32],
}

impl Lent<'_> {
    /// Addresses that are surely elements: all if there are no gaps, and otherwise the lowest and the highest.
    fn surely_written(&self) -> Option<[Range<usize>; 2]> {
        let (array, data) = (self.array?, self.bytes.addr().get());
        let (dense, width) = (array.host_byte_size(), array.element_type().byte_width());
        let (offset, span) = match &self.strides {
            None => (0, dense),
            Some(given) => {
                let (tight, span) = Strides::enclosing(array, given.byte_strides()).ok()?;
                (given.origin().checked_sub(tight.origin())?, span)
            }
        };
        // A leaf that does not fit its bytes is refused later, for that reason.
        let end = data + offset.checked_add(span).filter(|&end| end <= self.bytes.len())?;
        let start = end - span;
        Some(if span <= dense {
            [start..end, 0..0]
        } else {
            [start..start + width, end - width..end]
        })
    }
}

/// Refuses the overlaps that sorting shows. Only a look at every element would show the rest.
fn check_disjoint<'s>(leaves: impl Iterator<Item = Result<Lent<'s>>>) -> Result<()> {
    let mut runs = Vec::with_capacity(leaves.size_hint().0);
    for (position, leaf) in leaves.enumerate() {
        let leaf = leaf?;
        let elements = leaf.surely_written().into_iter().flatten().map(|run| (run, "data"));
        let sizes = (!leaf.sizes.is_null()).then(|| {
            let start = leaf.sizes.addr();
            (start..start.saturating_add(leaf.sizes.len() * size_of::<i32>()), "dynamic_sizes")
        });
        let written = elements.chain(sizes).filter(|(run, _)| !run.is_empty());
        runs.extend(written.map(|(run, field)| (run, position, field)));
    }
    runs.sort_unstable_by_key(|(run, position, _)| (run.start, *position));
    match runs.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
        Some([(_, first, field), (_, second, other)]) => Err(Failure::invalid(format_args!(
            "`leaves[{first}].{field}` and `leaves[{second}].{other}` overlap, which a destination's may not"
        ))),
        _ => Ok(()),
    }
}

/// A value in dense host memory that the library has allocated. Each leaf is aligned to 64 bytes.
#[derive(Debug)]
pub struct BufferryOwnedLiteral {
    shape: BufferryShape,
    leaves: Box<[BufferryLeaf]>,
    /// Moving it does not move the memory that `leaves` point to.
    _memory: OwnedLiteral,
}

impl From<OwnedLiteral> for BufferryOwnedLiteral {
    fn from(mut literal: OwnedLiteral) -> Self {
        let leaves = literal.leaves_mut().map(|leaf| {
            let (bytes, _, sizes) = leaf.into_parts();
            BufferryLeaf {
                struct_size: size_of::<BufferryLeaf>(),
                size: bytes.len(),
                data: if bytes.is_empty() { ptr::null_mut() } else { bytes.as_mut_ptr().cast() },
                byte_strides: ptr::null(),
                origin: 0,
                dynamic_sizes: sizes.map_or(ptr::null_mut(), <[i32]>::as_mut_ptr),
            }
        });
        let leaves = leaves.collect();
        Self { shape: BufferryShape(literal.shape().clone()), leaves, _memory: literal }
    }
}

/// A literal of zeros in pinned memory. A transfer that is given a release callback moves it without staging.
///
/// Ownership: the caller frees `*owned`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_owned_literal_new_pinned(
    manager: Option<&BufferryManager>,
    shape: Option<&BufferryShape>,
    owned: Option<&mut *mut BufferryOwnedLiteral>,
) -> Option<Box<BufferryError>> {
    create(owned, "owned", || {
        Ok(required(manager, "manager")?.0.pinned_literal(&required(shape, "shape")?.0)?.into())
    })
}

/// Fills `literal` with the shape and the memory of `owned`, which may be read and written. To index its leaves
/// in a program that may meet a later library, step by their `struct_size`.
///
/// Ownership: all that it points to lives as long as `owned`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_owned_literal_view(
    owned: Option<&BufferryOwnedLiteral>,
    literal: *mut BufferryLiteral,
) -> Option<Box<BufferryError>> {
    call(|| {
        let BufferryOwnedLiteral { shape, leaves, .. } = required(owned, "owned")?;
        let view = BufferryLiteral {
            struct_size: 0,
            shape,
            leaves: leaves.as_ptr(),
            leaf_count: leaves.len(),
            regions: ptr::null(),
            region_count: 0,
            cast: 0,
        };
        // SAFETY: the header's rules.
        unsafe { view.write(literal, "literal") }
    })
}

/// Frees a literal that no transfer is using.
///
/// Ownership: takes `owned`.
/// Threads: exclusive use of `owned`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_owned_literal_free(owned: Option<Box<BufferryOwnedLiteral>>) {
    free(owned);
}
