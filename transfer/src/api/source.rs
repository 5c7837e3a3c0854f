//! What an upload reads, and for how long it may.

use std::borrow::Borrow;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use bufferry_backend::Released;
use bufferry_literal::{Literal, OwnedLiteral};
use bufferry_shape::{PrimitiveType, Region};

use crate::Result;
use crate::engine::{HostHold, has_users_memory};
use crate::plan::Casts;

/// The host memory of an upload. Every form is sound under `mem::forget` and panics.
///
/// | From | The memory is free when | Pinned memory |
/// |---|---|---|
/// | `Literal`, `&Literal`, `&OwnedLiteral` | the call returns | is staged |
/// | `OwnedLiteral`, `Arc<OwnedLiteral>`, [`Source::owned`] | the transfer drops it | goes by direct DMA |
/// | a literal given to a [`Scope`](crate::Scope) | the scope ends | is staged |
/// | [`Source::raw`] | the release callback runs | goes by direct DMA |
///
/// A borrowed upload does the CPU's share of the work before it returns, and one that does not fit the uploads'
/// staging also waits for the device, until its manager's [deadline](crate::TransferManager::with_deadline). The other
/// forms never block.
///
/// A refused upload drops its source. To be able to try again, pass an `Arc` and keep a clone.
pub struct Source<'a> {
    // Declared first, so that it is dropped before what it borrows from.
    view: View<'a>,
    hold: Option<HostHold>,
    pub(super) casts: Casts,
}

enum View<'a> {
    Lent(&'a Literal<'a>),
    Made(Literal<'a>),
    /// Memory that the hold keeps. The box hides its borrows from any function that is given the source and
    /// lets the hold go before it returns.
    Kept(Anchored<Literal<'static>>),
}

impl Source<'static> {
    /// A literal that borrows from `owner`, such as a `Vec` or a mapped file. The transfer drops the owner on the
    /// callback thread, once it has no more use for the memory.
    ///
    /// ```
    /// use bufferry::{Device, Literal, Source, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// let batch = Source::owned(vec![0.5f32; 6], |values| Ok(Literal::array(values, [2, 3])?))?;
    /// let buffer = manager.to_device(batch)?;
    /// assert_eq!(manager.from_device(&buffer)?.to_vec::<f32>(&[])?, [0.5; 6]);
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    pub fn owned<T: Send + 'static>(
        owner: T,
        view: impl for<'x> FnOnce(&'x T) -> Result<Literal<'x>>,
    ) -> Result<Self> {
        let owner = Anchored::new(owner);
        // SAFETY: the owner stays where it is, untouched, until the hold drops it after the literal's last use.
        let view = unsafe { View::kept(view(owner.get())?) };
        Ok(Self::new(view, Some(HostHold::owning(true, owner))))
    }

    /// A literal whose memory the caller keeps until `release` says that it may stop.
    ///
    /// `release` runs exactly once, also on failure: on the callback thread, or on the caller's if the source is
    /// refused or dropped unused.
    ///
    /// # Safety
    /// The literal's memory stays valid and unchanged until `release` is told [`Released::Unused`].
    pub unsafe fn raw(
        literal: Literal<'_>,
        release: impl FnOnce(Released) + Send + 'static,
    ) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { View::kept(literal) }, Some(HostHold::calling(release)))
    }

    fn holding(literal: impl Borrow<OwnedLiteral> + Send + 'static) -> Self {
        // SAFETY: moving an owned literal does not move its leaves, and nobody writes it while the hold has it.
        let view = unsafe { View::kept(literal.borrow().as_literal()) };
        let is_users = has_users_memory(literal.borrow());
        Self::new(view, Some(HostHold::owning(is_users, literal)))
    }
}

impl View<'_> {
    /// # Safety
    /// The view is not used once the literal's memory has gone.
    unsafe fn kept(literal: Literal<'_>) -> Self {
        // SAFETY: only the lifetime changes, and the caller vouches for that.
        Self::Kept(Anchored::new(unsafe {
            std::mem::transmute::<Literal<'_>, Literal<'static>>(literal)
        }))
    }
}

impl<'a> Source<'a> {
    #[inline]
    fn new(view: View<'a>, hold: Option<HostHold>) -> Self {
        Self { view, hold, casts: Casts::None }
    }

    /// A [region](Literal::region) of the source, whose memory is kept as before. So some pages of a shared, pinned
    /// literal go by direct DMA.
    pub fn region(mut self, region: &Region) -> Result<Self> {
        self.view = match &self.view {
            View::Lent(literal) => View::Made(literal.region(region)?),
            View::Made(literal) => View::Made(literal.region(region)?),
            View::Kept(literal) => View::Kept(Anchored::new(literal.get().region(region)?)),
        };
        Ok(self)
    }

    /// Casts floating-point leaves to this type on the way, rounding to nearest even as `ml_dtypes` does.
    ///
    /// Casts are among `f32`, `f16`, `bf16`, `f8e4m3fn` and `f8e5m2`. New memory gets the type for every leaf that has
    /// one of those. In memory that exists, each leaf has either this type or its source's.
    ///
    /// ```
    /// use bufferry::{Device, Literal, PrimitiveType, Source, TransferManager, bf16};
    ///
    /// let manager = TransferManager::new(Device::open_default()?);
    /// let source = Source::from(Literal::array(&[1.0f32, 257.0], [2])?);
    /// let buffer = manager.to_device(source.cast(PrimitiveType::BF16))?;
    /// assert_eq!(manager.from_device(&buffer)?.to_vec::<bf16>(&[])?, [1.0, 256.0].map(bf16::from_f32));
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    #[must_use]
    pub fn cast(mut self, to: PrimitiveType) -> Self {
        self.casts = Casts::To(to);
        self
    }

    /// The literal.
    #[inline]
    pub fn literal(&self) -> &Literal<'_> {
        match &self.view {
            View::Lent(literal) => literal,
            View::Made(literal) => literal,
            View::Kept(literal) => literal.get(),
        }
    }

    #[inline]
    pub(crate) fn is_borrowed(&self) -> bool {
        self.hold.is_none()
    }

    /// Lets a borrowed source be read after its upload's call has returned.
    ///
    /// # Safety
    /// The borrow lasts until `loan` has been dropped.
    pub(super) unsafe fn lent_until(mut self, loan: impl Send + 'static) -> Self {
        self.hold.get_or_insert_with(|| HostHold::lent(loan));
        self
    }

    /// What keeps the memory alive, now that a plan has its addresses.
    #[inline]
    pub(super) fn take_hold(&mut self) -> Option<HostHold> {
        self.hold.take()
    }
}

/// A box that can move while its value is borrowed, and that says nothing of what its value borrows.
struct Anchored<T>(NonNull<T>);

// SAFETY: it owns its value, as a box does.
unsafe impl<T: Send> Send for Anchored<T> {}

impl<T> Anchored<T> {
    fn new(value: T) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }

    #[inline]
    fn get(&self) -> &T {
        // SAFETY: the value lives until `self` is dropped, and is never written.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Anchored<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<'a> From<&'a Literal<'a>> for Source<'a> {
    #[inline]
    fn from(literal: &'a Literal<'a>) -> Self {
        Self::new(View::Lent(literal), None)
    }
}

impl<'a> From<Literal<'a>> for Source<'a> {
    #[inline]
    fn from(literal: Literal<'a>) -> Self {
        Self::new(View::Made(literal), None)
    }
}

impl<'a> From<&'a OwnedLiteral> for Source<'a> {
    #[inline]
    fn from(literal: &'a OwnedLiteral) -> Self {
        literal.as_literal().into()
    }
}

impl From<OwnedLiteral> for Source<'_> {
    fn from(literal: OwnedLiteral) -> Self {
        Source::holding(literal)
    }
}

impl From<Arc<OwnedLiteral>> for Source<'_> {
    fn from(literal: Arc<OwnedLiteral>) -> Self {
        Source::holding(literal)
    }
}

impl fmt::Debug for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source")
            .field("shape", self.literal().shape())
            .field("borrowed", &self.is_borrowed())
            .finish()
    }
}
