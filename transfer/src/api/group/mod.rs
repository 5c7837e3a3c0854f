//! Spreads a host array over several devices, and gathers it.
//!
//! Each call plans and checks every shard, and only then starts them all.

mod loans;
pub(super) mod sharding;

use std::time::Instant;

use bufferry_backend::{Device, MemoryKind};
use bufferry_literal::{Literal, LiteralMut, OwnedLiteral};
use bufferry_shape::{Region, Shape};

use self::loans::Loans;
pub use self::sharding::Sharding;
use self::sharding::{check_replicas, even_slices, join, slices_for};
use super::{Source, TransferManager};
use crate::buffer::{BufferView, BufferViewMut, ShapedBuffer};
use crate::engine::{HostHold, PlanRef, Request};
use crate::order::{Dependencies, Transfer, check_may_block};
use crate::plan::{Casts, Plan, check_transferable};
use crate::{Error, Result, TransferOptions};

/// Several devices, each with a [manager](TransferManager), that hold shards of the same arrays.
///
/// The transfers of one call all run at once, straight from or into the caller's array. The managers share their copy
/// threads and lanes, so [`TransferOptions::threads`] bounds those for the whole group. Clones share it.
///
/// ```
/// use bufferry::{Device, DeviceGroup, Literal, Platform, Sharding};
///
/// let group = DeviceGroup::new([Device::open(Platform::Host, 0)?, Device::open(Platform::Host, 1)?])?;
/// let matrix = Literal::array(&[1u8, 2, 3, 4, 5, 6], [2, 3])?;
///
/// let shards = group.to_devices(&matrix, Sharding::Split(1))?;
/// assert_eq!(group.managers()[1].from_device(&shards[1])?.to_vec::<u8>(&[])?, [3, 6]);
/// assert_eq!(group.from_devices(&shards, Sharding::Split(1))?, matrix);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DeviceGroup {
    /// Never empty.
    managers: Vec<TransferManager>,
}

impl DeviceGroup {
    /// A group of at least one device, with the default options. A device may be named more than once.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Result<Self> {
        Self::with_options(devices, TransferOptions::default())
    }

    /// A group whose managers each have these options.
    pub fn with_options(
        devices: impl IntoIterator<Item = Device>,
        options: TransferOptions,
    ) -> Result<Self> {
        let mut managers = Vec::new();
        for device in devices {
            managers.push(TransferManager::beside(managers.first(), device, options.clone())?);
        }
        if managers.is_empty() {
            return Err(Error::InvalidUse("a group needs at least one device".into()));
        }
        Ok(Self { managers })
    }

    /// A handle on the same group, whose calls and managers have a [deadline](TransferManager::with_deadline).
    #[must_use = "only the handle that it returns has the deadline"]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self { managers: self.managers.iter().map(|it| it.with_deadline(deadline)).collect() }
    }

    /// One for each device, in order. Shutting one down leaves the others their threads.
    pub fn managers(&self) -> &[TransferManager] {
        &self.managers
    }

    /// The region of an array that [`to_devices`](Self::to_devices) gives each device, if it is split along `axis`.
    pub fn regions(&self, array: &Shape, axis: usize) -> Result<Vec<Region>> {
        even_slices(array, axis, self.managers.len())
    }

    /// Allocates a buffer on each device, and starts to fill it with its shard.
    ///
    /// A borrowed source is free again when the call returns, and an owned one after the last device is done with it.
    /// An owned one goes by direct DMA to each device that it is pinned for.
    pub fn to_devices<'a>(
        &self,
        source: impl Into<Source<'a>>,
        sharding: Sharding,
    ) -> Result<Vec<ShapedBuffer>> {
        let source = source.into();
        let count = self.managers.len();
        let parts = cut(source.literal(), sharding, count, |axis| {
            self.regions(source.literal().shape(), axis)
        })?;
        let allocate = |(manager, part): (&TransferManager, Literal<'_>)| {
            let mut part = Source::from(part);
            part.casts = source.casts;
            manager.allocate_for(&part, manager.when_full(&source))
        };
        let mut buffers = self.managers.iter().zip(parts).map(allocate).collect::<Result<_>>()?;
        self.to_devices_into(source, sharding, &mut buffers as &mut Vec<_>)?;
        Ok(buffers)
    }

    /// Starts to overwrite a view on each device with its shard, and gives each one's transfer. Errors are as for
    /// [`TransferManager::to_device_into`], so after a refusal no view has changed.
    ///
    /// With a borrowed source it waits for earlier work on the views, and makes no copy. Only a shard that waits for
    /// the program itself, as for an unfilled promise, is [copied to the heap](TransferOptions::spill_bytes).
    pub fn to_devices_into<'a, 'b>(
        &self,
        source: impl Into<Source<'a>>,
        sharding: Sharding,
        to: impl IntoIterator<Item = impl Into<BufferViewMut<'b>>>,
    ) -> Result<Vec<Transfer>> {
        let (mut source, mut to) = (source.into(), Vec::from_iter(to.into_iter().map(Into::into)));
        let views: Vec<_> = to.iter().map(BufferViewMut::as_view).collect();
        let (whole, shapes) = (source.literal(), self.shapes_of(&views)?);
        let parts =
            cut(whole, sharding, to.len(), |axis| slices_for(whole.shape(), axis, &shapes))?;
        let mut shards = Vec::new();
        for ((manager, part), to) in self.managers.iter().zip(parts).zip(&mut to) {
            let plan = manager.plan_upload(&part, &to.as_view(), source.casts)?;
            let mut earlier = Dependencies::default();
            to.add_write_dependencies(&mut earlier)?;
            shards.push((manager, plan, to, earlier.needs_user()));
        }

        let (owner, mut loans) = (source.take_hold().map(HostHold::shared), Loans::default());
        let start = |(manager, mut plan, to, needs_user): (&TransferManager, Plan, _, _)| {
            let start = |hold| {
                // SAFETY: the plan was made for this view. The source's memory is kept by each share of its hold, or
                // else is borrowed until `loans` has been dropped.
                let request = unsafe { Request::upload(PlanRef::Own(&mut plan), hold, to) };
                manager.engine.start(request, manager.call())
            };
            match &owner {
                Some(owner) => start(Some(owner.share())),
                // The caller may be the one that it waits for.
                None if needs_user => start(None),
                None => loans.lend(|hold| start(Some(hold))),
            }
        };
        let transfers = shards.into_iter().map(start).collect::<Result<_>>()?;
        // Any other failure is the device's, and goes to its own shard.
        loans.wait(self.deadline(), |error| matches!(error, Error::Literal(_)))?;
        Ok(transfers)
    }

    /// Waits for a view on each device, and returns the value that they make up, in the first one's dimension order.
    /// Of replicas it reads only the first.
    pub fn from_devices<'b>(
        &self,
        from: impl IntoIterator<Item = impl Into<BufferView<'b>>>,
        sharding: Sharding,
    ) -> Result<OwnedLiteral> {
        let from = Vec::from_iter(from.into_iter().map(Into::into));
        let (shapes, engine) = (self.shapes_of(&from)?, &self.managers[0].engine);
        engine.check()?;
        check_transferable(&from[0].side())?;
        let shape = match sharding {
            Sharding::Split(axis) => join(&shapes, axis)?.0.into(),
            Sharding::Replicated => shapes[0].to_host_shape(),
        };
        let mut whole =
            engine.allocate_literal(MemoryKind::UnpinnedHost, &shape, false, self.deadline())?;
        self.from_devices_into(from, sharding, &mut whole.as_literal_mut())?;
        Ok(whole)
    }

    /// Like [`from_devices`](Self::from_devices), into `to` in that literal's own layout.
    ///
    /// If one shard fails, the others are cancelled, and some of `to` may have been written.
    pub fn from_devices_into<'b>(
        &self,
        from: impl IntoIterator<Item = impl Into<BufferView<'b>>>,
        sharding: Sharding,
        to: &mut LiteralMut<'_>,
    ) -> Result<()> {
        let from = Vec::from_iter(from.into_iter().map(Into::into));
        let shapes = self.shapes_of(&from)?;
        let slices = match sharding {
            Sharding::Split(axis) => slices_for(to.shape(), axis, &shapes)?,
            Sharding::Replicated => {
                check_replicas(&shapes)?;
                return self.managers[0].from_device_into(from[0].reborrow(), to);
            }
        };
        let mut shards = Vec::new();
        for ((manager, slice), from) in self.managers.iter().zip(&slices).zip(&from) {
            // A plan has addresses and no reference, so the slices may lie between each other.
            let mut part = to.subtree_mut(&[])?.region(slice)?;
            let plan = manager.plan_download(from, &mut part, Casts::None)?;
            let mut earlier = Dependencies::default();
            from.add_read_dependencies(&mut earlier)?;
            check_may_block(manager.device(), || {
                self.deadline().is_none() && earlier.needs_user()
            })?;
            shards.push((manager, plan, from));
        }

        let mut loans = Loans::default();
        for (manager, mut plan, from) in shards {
            loans.lend(|hold| {
                // SAFETY: the plan was made for this view. No two slices share an element, and we borrow `to`
                // exclusively until `loans` has been dropped.
                let request =
                    unsafe { Request::download(from, PlanRef::Own(&mut plan), Some(hold)) };
                manager.engine.start(request, manager.call())
            })?;
        }
        loans.wait(self.deadline(), |_| true)
    }

    /// [Shuts down](TransferManager::shutdown) every manager, and so their threads. It gives the first error.
    pub fn shutdown(&self, deadline: Instant) -> Result<()> {
        self.managers.iter().map(|manager| manager.shutdown(deadline)).fold(Ok(()), Result::and)
    }

    fn deadline(&self) -> Option<Instant> {
        self.managers[0].deadline
    }

    /// Checks that there is one view for each device, in order.
    pub(super) fn shapes_of<'v>(&self, views: &'v [BufferView<'_>]) -> Result<Vec<&'v Shape>> {
        let (given, wanted) = (views.len(), self.managers.len());
        if given != wanted {
            return Err(Error::InvalidUse(format!(
                "the group needs one buffer for each of its devices, which is {wanted}, but was given {given}"
            )));
        }
        let shape = |(manager, view): (&TransferManager, &'v BufferView<'_>)| {
            view.check_device(manager.device()).map(|()| view.shape())
        };
        self.managers.iter().zip(views).map(shape).collect()
    }
}

/// What each of `count` devices gets of a literal.
fn cut<'a>(
    whole: &Literal<'a>,
    sharding: Sharding,
    count: usize,
    slices: impl FnOnce(usize) -> Result<Vec<Region>>,
) -> Result<Vec<Literal<'a>>> {
    match sharding {
        Sharding::Split(axis) => slices(axis)?.iter().map(|it| Ok(whole.region(it)?)).collect(),
        Sharding::Replicated => Ok(vec![whole.clone(); count]),
    }
}
