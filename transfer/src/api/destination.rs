//! What a download writes, and for how long it may.

use std::fmt;
use std::sync::Arc;

use bufferry_backend::Released;
use bufferry_literal::{LiteralMut, OwnedLiteral};
use bufferry_shape::{PrimitiveType, Region};

use super::TransferManager;
use crate::buffer::BufferView;
use crate::engine::{Call, HostHold, PlanRef, Readback, Request};
use crate::order::{Delivery, Transfer, Value};
use crate::plan::{Casts, Plan};
use crate::{Error, Result};

/// The host memory of a [download](TransferManager::download), which gives a `T`. It mirrors
/// [`Source`](crate::Source).
///
/// | From | The memory is the caller's again when | Pinned memory | `T` |
/// |---|---|---|---|
/// | `LiteralMut`, `&mut OwnedLiteral` | the call returns | is staged | `()` |
/// | either, given to a [`Scope`](crate::Scope) | the scope ends | is staged | `()` |
/// | `OwnedLiteral` | the transfer gives it back | goes by direct DMA | `OwnedLiteral` |
/// | [`Destination::allocated`] | the transfer gives it | | `OwnedLiteral` |
/// | [`Destination::raw`] | the release callback runs | goes by direct DMA | `()` |
///
/// The first form waits for the data. The others never block.
///
/// ```
/// use bufferry::{Destination, Device, Literal, LiteralMut, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let buffer = manager.to_device(Literal::array(&[1u8, 2], [2])?)?;
///
/// let mut values = [0u8; 2];
/// manager.download(&buffer, LiteralMut::array(&mut values, [2])?).wait()?;
/// let literal = manager.download(&buffer, Destination::allocated()).wait()?;
/// assert_eq!(literal.to_vec::<u8>(&[])?, values);
/// # Ok::<(), bufferry::Error>(())
/// ```
pub struct Destination<'a, T = ()> {
    memory: Memory<'a>,
    value: Value<T>,
    choices: Choices,
}

#[derive(Default)]
struct Choices {
    /// Each is a region of the one before it.
    regions: Vec<Region>,
    casts: Casts,
}

enum Memory<'a> {
    /// With no hold, it is borrowed for the call.
    Given(LiteralMut<'a>, Option<HostHold>),
    Owned(OwnedLiteral, Delivery<OwnedLiteral>),
    Allocated(Delivery<OwnedLiteral>),
}

impl<'a> Destination<'a> {
    /// A literal that no DMA engine is given, so that it is free again after any outcome.
    ///
    /// # Safety
    /// Its memory stays alive, and nothing else uses it, until the transfer has an outcome.
    #[doc(hidden)]
    pub unsafe fn staged(literal: LiteralMut<'a>) -> Self {
        // SAFETY: the caller's promise, since a hold is released before its transfer has an outcome.
        unsafe { Self::from(literal).lent_until(()) }
    }

    /// A literal whose memory the caller keeps until `release` says that it may stop.
    ///
    /// `release` runs exactly once, also on failure: on the callback thread, or on the caller's if the destination
    /// is refused or dropped unused.
    ///
    /// # Safety
    /// Nothing else uses the literal's memory until the transfer has succeeded or `release` is told
    /// [`Released::Unused`].
    pub unsafe fn raw(
        literal: LiteralMut<'a>,
        release: impl FnOnce(Released) + Send + 'static,
    ) -> Self {
        Self::new(Memory::Given(literal, Some(HostHold::calling(release))), Value::Here(Some(())))
    }
}

impl Destination<'_, OwnedLiteral> {
    /// A new literal in the device's dimension order. It takes no memory while the download waits for a promise.
    pub fn allocated() -> Self {
        let delivery = Delivery::default();
        Self::new(Memory::Allocated(Arc::clone(&delivery)), Value::Delivered(delivery))
    }
}

impl<'a> From<LiteralMut<'a>> for Destination<'a> {
    fn from(literal: LiteralMut<'a>) -> Self {
        Self::new(Memory::Given(literal, None), Value::Here(Some(())))
    }
}

impl<'a> From<&'a mut OwnedLiteral> for Destination<'a> {
    fn from(literal: &'a mut OwnedLiteral) -> Self {
        literal.as_literal_mut().into()
    }
}

impl From<OwnedLiteral> for Destination<'_, OwnedLiteral> {
    fn from(literal: OwnedLiteral) -> Self {
        let delivery = Delivery::default();
        Self::new(Memory::Owned(literal, Arc::clone(&delivery)), Value::Delivered(delivery))
    }
}

impl<'a, T> Destination<'a, T> {
    #[inline]
    fn new(memory: Memory<'a>, value: Value<T>) -> Self {
        Self { memory, value, choices: Choices::default() }
    }

    /// Writes only a [region](LiteralMut::region) of the literal. An owned one still comes back whole. A region that
    /// does not fit is refused when the download starts.
    #[must_use]
    pub fn region(mut self, region: &Region) -> Self {
        self.choices.regions.push(region.clone());
        self
    }

    /// Casts floating-point leaves to this type, as [`Source::cast`](crate::Source::cast) does.
    #[must_use]
    pub fn cast(mut self, to: PrimitiveType) -> Self {
        self.choices.casts = Casts::To(to);
        self
    }

    /// Lets borrowed memory be written after its download's call has returned.
    ///
    /// # Safety
    /// The borrow lasts until `loan` has been dropped.
    pub(super) unsafe fn lent_until(mut self, loan: impl Send + 'static) -> Self {
        if let Memory::Given(_, hold @ None) = &mut self.memory {
            *hold = Some(HostHold::lent(loan));
        }
        self
    }

    /// Starts the download, unless `allowed` says no. A refusal comes through the transfer, which then has what
    /// the caller handed over.
    pub(super) fn start(
        self,
        manager: &TransferManager,
        from: &BufferView<'_>,
        call: Call<'_>,
        allowed: Result<()>,
    ) -> Transfer<T> {
        let started = self.memory.start(manager, from, self.choices, call, allowed);
        started.unwrap_or_else(|error| Transfer::refused(manager.device(), error)).with(self.value)
    }

    /// Like [`start`](Self::start), for the calls that return a refusal.
    pub(super) fn try_start(
        self,
        manager: &TransferManager,
        from: &BufferView<'_>,
        call: Call<'_>,
    ) -> Result<Transfer<T>> {
        Ok(self.memory.start(manager, from, self.choices, call, Ok(()))?.with(self.value))
    }
}

impl Memory<'_> {
    fn start(
        self,
        manager: &TransferManager,
        from: &BufferView<'_>,
        Choices { regions, casts }: Choices,
        call: Call<'_>,
        allowed: Result<()>,
    ) -> Result<Transfer> {
        let engine = &manager.engine;
        let plan_for = |literal: LiteralMut<'_>| {
            manager.plan_download(
                from,
                &mut regions.iter().try_fold(literal, LiteralMut::region)?,
                casts,
            )
        };
        let (plan, hold) = match self {
            Self::Given(literal, hold) => (plan_for(literal), hold),
            Self::Owned(mut literal, delivery) => {
                let plan = plan_for(literal.as_literal_mut());
                (plan, Some(HostHold::delivering(literal, delivery, Some(regions))))
            }
            Self::Allocated(delivery) => {
                allowed.and(engine.check_for(from))?;
                if let Some(region) = regions.first() {
                    return Err(Error::InvalidUse(format!(
                        "a new literal is written whole, so {region} cannot be taken from it; take a region of the buffer"
                    )));
                }
                let mut readback = Readback::new(engine, from, delivery, casts)?;
                // SAFETY: it was made for this view just now.
                let request = unsafe { Request::readback(from, &mut readback) };
                return Ok(engine.start::<Transfer>(request, call)?.cancelled_on_drop());
            }
        };
        let mut plan = allowed.and(plan)?;
        // SAFETY: the memory is borrowed for this call, or else kept until its hold is released. An owned literal's
        // leaves do not move with it.
        let request = unsafe { Request::download(from, PlanRef::Own(&mut plan), hold) };
        engine.start(request, call)
    }
}

impl TransferManager {
    #[inline]
    pub(super) fn plan_download(
        &self,
        from: &BufferView<'_>,
        to: &mut LiteralMut<'_>,
        casts: Casts,
    ) -> Result<Plan> {
        self.engine.check_for(from)?;
        let (shape, leaves) = to.shape_and_leaves_mut();
        Plan::download(self.engine.planning(casts), shape, leaves, &from.side())
    }
}

impl<T> fmt::Debug for Destination<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = match &self.memory {
            Memory::Given(literal, _) => Some(literal.shape()),
            Memory::Owned(literal, _) => Some(literal.shape()),
            Memory::Allocated(_) => None,
        };
        f.debug_struct("Destination").field("shape", &shape).finish_non_exhaustive()
    }
}
