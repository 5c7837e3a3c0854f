//! The memory of one leaf.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::Strides;

/// The memory of one leaf of a [`Literal`](crate::Literal).
///
/// A leaf is checked when a literal takes it. In a literal:
///
/// - without strides, its bytes are exactly the array's `host_byte_size()`, dense in the shape's
///   dimension order, at any alignment (a token has none);
/// - with strides, every element within the bounds lies in its bytes;
/// - it has dynamic sizes, one for every dimension, exactly if the array is dynamic. Their
///   *values* may be anything, since a destination's can be written.
#[derive(Clone)]
pub struct Leaf<'a> {
    /// No reference, since the gaps between strided elements may be somebody else's.
    bytes: NonNull<[u8]>,
    borrow: PhantomData<&'a [u8]>,
    extras: Option<Box<Extras<&'a [i32]>>>,
}

/// The memory of one leaf of a [`LiteralMut`](crate::LiteralMut).
///
/// What holds for a [`Leaf`] holds here too, and no two elements share a byte.
pub struct LeafMut<'a> {
    bytes: NonNull<[u8]>,
    borrow: PhantomData<&'a mut [u8]>,
    extras: Option<Box<Extras<&'a mut [i32]>>>,
}

// SAFETY: it stands for a `&[u8]`.
unsafe impl Send for Leaf<'_> {}
// SAFETY: likewise.
unsafe impl Sync for Leaf<'_> {}
// SAFETY: it stands for a `&mut [u8]`.
unsafe impl Send for LeafMut<'_> {}
// SAFETY: likewise.
unsafe impl Sync for LeafMut<'_> {}

/// What few leaves have, kept out of line so that the rest take three words.
#[derive(Clone, Default)]
struct Extras<Sizes> {
    strides: Option<Strides>,
    dynamic_sizes: Option<Sizes>,
}

const _: () = assert!(size_of::<Leaf<'_>>() == 3 * size_of::<usize>());

impl<'a> Leaf<'a> {
    /// A dense, static leaf.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        // SAFETY: all of it is borrowed for `'a`.
        unsafe { Self::from_raw(bytes.into()) }
    }

    /// Like [`new`](Self::new), for memory of which only the elements are lent.
    ///
    /// # Safety
    /// `bytes` lies in one allocation. The elements that the leaf has in its literal are initialised, and nothing
    /// writes them during `'a`. Unless that holds for the gaps too, the literal is only transferred or copied from.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self { bytes, borrow: PhantomData, extras: None }
    }

    /// Where the bytes are, without a claim on the gaps.
    #[inline]
    #[doc(hidden)]
    pub fn as_raw(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// The same bytes, with the elements where `strides` puts them.
    #[must_use]
    pub fn with_strides(mut self, strides: Strides) -> Self {
        self.extras.get_or_insert_default().strides = Some(strides);
        self
    }

    /// The same bytes, still laid out for the bounds, of which only `sizes` are in use.
    /// Static dimensions have an entry too.
    #[must_use]
    pub fn with_dynamic_sizes(mut self, sizes: &'a [i32]) -> Self {
        self.extras.get_or_insert_default().dynamic_sizes = Some(sizes);
        self
    }

    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        // SAFETY: they are borrowed, or else the caller of `from_raw` has promised not to ask.
        unsafe { self.bytes.as_ref() }
    }

    /// Where the elements lie, or `None` if they are dense in the shape's dimension order.
    #[inline]
    pub fn strides(&self) -> Option<&Strides> {
        self.extras.as_ref()?.strides.as_ref()
    }

    /// The current size of each dimension of a dynamic array, not checked against the bounds.
    #[inline]
    pub fn dynamic_sizes(&self) -> Option<&'a [i32]> {
        self.extras.as_ref()?.dynamic_sizes
    }
}

impl<'a> LeafMut<'a> {
    /// A dense, static leaf.
    #[inline]
    pub fn new(bytes: &'a mut [u8]) -> Self {
        // SAFETY: all of it is borrowed exclusively for `'a`.
        unsafe { Self::from_raw(bytes.into()) }
    }

    /// Like [`new`](Self::new), for memory of which only the elements are lent.
    ///
    /// # Safety
    /// `bytes` lies in one allocation. Nothing else uses the elements that the leaf has in its literal during `'a`.
    /// Unless the gaps are lent too and all is initialised, the literal is only transferred or copied to.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self { bytes, borrow: PhantomData, extras: None }
    }

    /// Like [`into_parts`](Self::into_parts), without a claim on the gaps.
    #[inline]
    #[doc(hidden)]
    pub fn into_raw_parts(self) -> (NonNull<[u8]>, Option<Strides>, Option<&'a mut [i32]>) {
        match self.extras {
            Some(extras) => (self.bytes, extras.strides, extras.dynamic_sizes),
            None => (self.bytes, None, None),
        }
    }

    /// The same bytes, with the elements where `strides` puts them.
    #[must_use]
    pub fn with_strides(mut self, strides: Strides) -> Self {
        self.extras.get_or_insert_default().strides = Some(strides);
        self
    }

    /// The same bytes, still laid out for the bounds, with a place for every dimension's size.
    #[must_use]
    pub fn with_dynamic_sizes(mut self, sizes: &'a mut [i32]) -> Self {
        self.extras.get_or_insert_default().dynamic_sizes = Some(sizes);
        self
    }

    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: as in `Leaf::bytes`.
        unsafe { self.bytes.as_ref() }
    }

    /// The bytes, to write.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `Leaf::bytes`, and the borrow is exclusive.
        unsafe { self.bytes.as_mut() }
    }

    /// The bytes, for as long as they are borrowed.
    #[inline]
    pub fn into_bytes(mut self) -> &'a mut [u8] {
        // SAFETY: as in `Leaf::bytes`, and the borrow is exclusive.
        unsafe { self.bytes.as_mut() }
    }

    /// The bytes, the strides and the dynamic sizes, to use at the same time.
    #[inline]
    pub fn into_parts(self) -> (&'a mut [u8], Option<Strides>, Option<&'a mut [i32]>) {
        let (mut bytes, strides, sizes) = self.into_raw_parts();
        // SAFETY: as in `Leaf::bytes`, and the borrow is exclusive.
        (unsafe { bytes.as_mut() }, strides, sizes)
    }

    /// Where the elements lie, or `None` if they are dense in the shape's dimension order.
    #[inline]
    pub fn strides(&self) -> Option<&Strides> {
        self.extras.as_ref()?.strides.as_ref()
    }

    /// The current size of each dimension of a dynamic array, not checked against the bounds.
    #[inline]
    pub fn dynamic_sizes(&self) -> Option<&[i32]> {
        self.extras.as_ref()?.dynamic_sizes.as_deref()
    }

    /// The dynamic sizes, to write.
    #[inline]
    pub fn dynamic_sizes_mut(&mut self) -> Option<&mut [i32]> {
        self.extras.as_mut()?.dynamic_sizes.as_deref_mut()
    }

    #[inline]
    pub(crate) fn as_leaf(&self) -> Leaf<'_> {
        let extras = self.extras.as_ref().map(|extras| {
            let dynamic_sizes = extras.dynamic_sizes.as_deref();
            Box::new(Extras { strides: extras.strides.clone(), dynamic_sizes })
        });
        Leaf { bytes: self.bytes, borrow: PhantomData, extras }
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> LeafMut<'_> {
        let extras = self.extras.as_mut().map(|extras| {
            let dynamic_sizes = extras.dynamic_sizes.as_deref_mut();
            Box::new(Extras { strides: extras.strides.clone(), dynamic_sizes })
        });
        LeafMut { bytes: self.bytes, borrow: PhantomData, extras }
    }
}

impl Default for Leaf<'_> {
    fn default() -> Self {
        Self::new(&[])
    }
}

impl Default for LeafMut<'_> {
    fn default() -> Self {
        Self::new(&mut [])
    }
}

macro_rules! debug_without_bytes {
    ($($name:ident),*) => {$(
        impl fmt::Debug for $name<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name))
                    .field("length", &self.bytes.len())
                    .field("strides", &self.strides())
                    .field("dynamic_sizes", &self.dynamic_sizes())
                    .finish()
            }
        }
    )*};
}

debug_without_bytes!(Leaf, LeafMut);
