//! What an upload reads, and for how long it may.

use std::borrow::Borrow;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use bufferry_backend::Released;
use bufferry_literal::{Literal, OwnedLiteral};

use crate::Result;
use crate::engine::{HostHold, has_users_memory};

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
        Ok(Self { view, hold: Some(HostHold::owning(true, owner)) })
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
        Self { view: unsafe { View::kept(literal) }, hold: Some(HostHold::calling(release)) }
    }

    fn holding(literal: impl Borrow<OwnedLiteral> + Send + 'static) -> Self {
        // SAFETY: moving an owned literal does not move its leaves, and nobody writes it while the hold has it.
        let view = unsafe { View::kept(literal.borrow().as_literal()) };
        let is_users = has_users_memory(literal.borrow());
        Self { view, hold: Some(HostHold::owning(is_users, literal)) }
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

impl Source<'_> {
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
        Self { view: View::Lent(literal), hold: None }
    }
}

impl<'a> From<Literal<'a>> for Source<'a> {
    #[inline]
    fn from(literal: Literal<'a>) -> Self {
        Self { view: View::Made(literal), hold: None }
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
