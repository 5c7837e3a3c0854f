//! What an upload reads, and for how long it may.

use std::borrow::Borrow;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bufferry_backend::Released;
use bufferry_literal::{Literal, OwnedLiteral};

use super::{Keeper, has_users_memory};
use crate::Result;

/// The host memory of an upload. Every form is sound under `mem::forget` and panics.
///
/// | From | The memory is free when | Pinned memory |
/// |---|---|---|
/// | `Literal`, `&Literal`, `&OwnedLiteral` | the call returns | is staged |
/// | `OwnedLiteral`, `Arc<OwnedLiteral>`, [`Source::owned`] | the transfer drops it | goes by direct DMA |
/// | a literal given to a [`Scope`](crate::Scope) | the scope ends | is staged |
/// | [`Source::raw`] | the release callback runs | goes by direct DMA |
///
/// A borrowed upload does the CPU's share of the work before it returns, and one that is larger than the staging
/// memory also waits for the device. The other forms never block.
pub struct Source<'a> {
    // Declared first, so that it is dropped before what it borrows from.
    view: View<'a>,
    keeper: Option<Keeper>,
}

enum View<'a> {
    Lent(&'a Literal<'a>),
    Made(Literal<'a>),
    /// Memory that the keeper holds. The box hides its borrows from any function that is given the source and
    /// lets the keeper go before it returns.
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
        // SAFETY: the owner stays where it is, untouched, until the keeper drops it after the literal's last use.
        let view = unsafe { View::kept(view(owner.get())?) };
        Ok(Self { view, keeper: Some(Keeper::owning(true, owner)) })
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
        Self { view: unsafe { View::kept(literal) }, keeper: Some(Keeper::new(true, release)) }
    }

    /// A source whose keeper holds `literal`, and `extra` beside it.
    fn holding<L: Borrow<OwnedLiteral> + Send + 'static>(
        literal: L,
        extra: impl Send + 'static,
    ) -> Self {
        // SAFETY: moving an owned literal does not move its leaves, and nobody writes it while the keeper has it.
        let view = unsafe { View::kept(literal.borrow().as_literal()) };
        let is_users = has_users_memory(literal.borrow());
        Self { view, keeper: Some(Keeper::owning(is_users, (literal, extra))) }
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
        self.keeper.is_none()
    }

    /// Lets a borrowed source be read after its upload's call has returned.
    ///
    /// # Safety
    /// The borrow lasts until that upload's [`Transfer`](crate::Transfer) has completed.
    pub(crate) unsafe fn scoped(mut self) -> Self {
        self.keeper.get_or_insert_with(Keeper::scoped);
        self
    }

    /// What keeps the memory alive, now that a plan has its addresses.
    #[inline]
    pub(crate) fn into_keeper(self) -> Option<Keeper> {
        self.keeper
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
        Self { view: View::Lent(literal), keeper: None }
    }
}

impl<'a> From<Literal<'a>> for Source<'a> {
    #[inline]
    fn from(literal: Literal<'a>) -> Self {
        Self { view: View::Made(literal), keeper: None }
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
        Source::holding(literal, ())
    }
}

impl From<Arc<OwnedLiteral>> for Source<'_> {
    fn from(literal: Arc<OwnedLiteral>) -> Self {
        Source::holding(literal, ())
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

/// Bounds the heap copies of borrowed sources whose uploads have to park.
#[derive(Debug)]
pub(crate) struct SpillBudget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

struct Spilled {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Drop for Spilled {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl SpillBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::default() }
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// An owned copy of `literal`, if the budget and the heap have room.
    pub fn spill(&self, literal: &Literal<'_>) -> Option<Source<'static>> {
        let bytes = OwnedLiteral::byte_size_for(literal.shape()).ok()?;
        let grow = |used: usize| used.checked_add(bytes).filter(|used| *used <= self.limit);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).ok()?;
        let spilled = Spilled { bytes, used: Arc::clone(&self.used) };
        Some(Source::holding(OwnedLiteral::from_literal(literal).ok()?, spilled))
    }
}
