//! Transfers that are planned once for a pair of shapes, and then given only memory.

use std::fmt;
use std::sync::{Arc, Mutex, TryLockError};
use std::time::Instant;

use bufferry_backend::Address;
use bufferry_literal::{LeafError, LiteralError, OwnedLiteral};
use bufferry_shape::{ArrayShape, Shape, ShapeIndex};

use super::TransferManager;
use crate::buffer::{BufferSide, BufferView, BufferViewMut, LeafMemory};
use crate::engine::{HostHold, PlanRef, Request};
use crate::error::leaf_index;
use crate::order::Transfer;
use crate::plan::{Casts, Direction, Plan};
use crate::{Error, Result};

/// Uploads and downloads between one host shape and one device shape, with every check and relayout plan made
/// ahead. Any thread may use it.
///
/// The host side is one dense slice for each of the shape's leaves, at any alignment; a token's is empty. A
/// transfer that runs on the caller's thread, as one does on an idle host device, allocates nothing unless it
/// changes a layout.
///
/// ```
/// use bufferry::{Device, Shape, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let (rows, columns): (Shape, Shape) = ("u8[2,2]{1,0}".parse()?, "u8[2,2]{0,1}".parse()?);
/// let prepared = manager.prepare(&rows, &columns)?;
///
/// let (mut buffer, mut back) = (manager.allocate(&columns)?, [0; 4]);
/// prepared.to_device_into([&[1, 2, 3, 4][..]], &mut buffer)?;
/// prepared.from_device_into(&buffer, [&mut back[..]])?;
/// assert_eq!(back, [1, 2, 3, 4]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Prepared {
    manager: TransferManager,
    planned: Arc<Planned>,
}

struct Planned {
    host_shape: Shape,
    device_shape: Shape,
    leaf_sizes: Box<[usize]>,
    /// The plan for both directions, but for its addresses.
    template: Plan,
    /// A copy of `template` to bind. Nobody waits for this lock: a call that finds it taken makes its own copy.
    spare: Mutex<Plan>,
}

impl TransferManager {
    /// Plans transfers between dense host memory of one static shape and buffers of another. The two may differ in
    /// layout alone.
    pub fn prepare(&self, host_shape: &Shape, device_shape: &Shape) -> Result<Prepared> {
        self.prepare_with(host_shape, device_shape, Casts::None)
    }

    /// [`prepare`](Self::prepare) for shapes that may also differ in their floating-point types, which are then
    /// [cast](crate::Source::cast) each way.
    pub fn prepare_cast(&self, host_shape: &Shape, device_shape: &Shape) -> Result<Prepared> {
        self.prepare_with(host_shape, device_shape, Casts::Any)
    }

    fn prepare_with(
        &self,
        host_shape: &Shape,
        device_shape: &Shape,
        casts: Casts,
    ) -> Result<Prepared> {
        device_shape.check_transferable()?;
        // This refuses the layouts that host memory cannot have.
        OwnedLiteral::byte_size_for(host_shape)?;
        if let Some(dynamic) = [host_shape, device_shape].iter().find(|shape| !shape.is_static()) {
            let shape = dynamic.brief();
            return Err(Error::InvalidUse(format!(
                "{shape} is dynamic, so its transfers cannot be planned ahead"
            )));
        }
        let host_shape = host_shape.to_host_shape();
        let side = BufferSide {
            shape: device_shape,
            tree: device_shape,
            index: &ShapeIndex::root(),
            first_leaf: 0,
            memory: &vec![LeafMemory::default(); device_shape.leaf_count()],
            region: None,
            device: None,
        };
        let template =
            Plan::template(Direction::ToDevice, self.engine.planning(casts), &host_shape, &side)?;
        let size = |leaf: &Shape| leaf.as_array().map_or(0, ArrayShape::host_byte_size);
        let planned = Planned {
            leaf_sizes: host_shape.leaves().iter().map(size).collect(),
            host_shape,
            device_shape: device_shape.clone(),
            spare: Mutex::new(template.clone()),
            template,
        };
        Ok(Prepared { manager: self.clone(), planned: Arc::new(planned) })
    }
}

impl Prepared {
    /// A handle on the same plan whose blocking calls have a [deadline](TransferManager::with_deadline).
    #[must_use = "only the handle that it returns has the deadline"]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self { manager: self.manager.with_deadline(deadline), planned: Arc::clone(&self.planned) }
    }

    /// The shape of the host side.
    pub fn host_shape(&self) -> &Shape {
        &self.planned.host_shape
    }

    /// The shape, with its layouts, that a buffer must have.
    pub fn device_shape(&self) -> &Shape {
        &self.planned.device_shape
    }

    /// The length of each leaf's slice.
    #[inline]
    pub fn leaf_sizes(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.planned.leaf_sizes.iter().copied()
    }

    /// As [`TransferManager::to_device_into`], from memory that is borrowed for the call.
    /// A later failure goes to the leaves' definition events.
    #[inline]
    pub fn to_device_into<'a, 'b>(
        &self,
        leaves: impl IntoIterator<Item = &'a [u8]>,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<()> {
        let (manager, mut to) = (&self.manager, to.into());
        let host = leaves.into_iter().map(|leaf| (Address::of_host(leaf.as_ptr()), leaf.len()));
        self.with_plan(to.as_view().is_contiguous(), |plan| {
            self.bind(plan, host, &to.as_view())?;
            // SAFETY: the slices outlive this call.
            let request = unsafe { Request::upload(PlanRef::Shared(plan), None, &mut to) };
            manager.engine.start(request, manager.call())
        })
    }

    /// As [`TransferManager::from_device_into`]: it waits for the data.
    #[inline]
    pub fn from_device_into<'a, 'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        leaves: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        let (manager, from) = (&self.manager, from.into());
        self.with_plan(from.is_contiguous(), |plan| {
            self.bind(plan, leaves.into_iter().map(destination), &from)?;
            // SAFETY: we borrow the slices exclusively until this returns.
            let request = unsafe { Request::download(&from, PlanRef::Shared(plan), None) };
            manager.engine.start(request, manager.call())
        })
    }

    /// Starts a download, and never blocks. No DMA engine is given the memory, even if it is pinned.
    ///
    /// # Safety
    /// The slices stay alive, and nothing else uses them, until the transfer has an outcome.
    pub unsafe fn from_device_into_raw<'a, 'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        leaves: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<Transfer> {
        let (from, mut plan) = (from.into(), self.planned.template.clone());
        self.bind(&mut plan, leaves.into_iter().map(destination), &from)?;
        // SAFETY: the caller's promise, since a hold is released before its transfer has an outcome.
        let request =
            unsafe { Request::download(&from, PlanRef::Own(&mut plan), Some(HostHold::lent(()))) };
        self.manager.engine.start(request, self.manager.call())
    }

    pub(super) fn manager(&self) -> &TransferManager {
        &self.manager
    }

    pub(super) fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.manager.deadline = deadline;
    }

    /// The plan with a view's addresses, and no host side.
    pub(super) fn plan_for(&self, view: &BufferView<'_>) -> Result<Plan> {
        let mut plan = self.planned.template.clone();
        self.bind(&mut plan, self.leaf_sizes().map(|len| (Address::default(), len)), view)?;
        Ok(plan)
    }

    #[inline]
    fn with_plan(
        &self,
        is_contiguous: bool,
        run: impl FnOnce(&mut Plan) -> Result<()>,
    ) -> Result<()> {
        if !is_contiguous {
            // Its gaps would stay in the spare.
            return run(&mut self.planned.template.clone());
        }
        let (mut spare, mut own);
        let plan = match self.planned.spare.try_lock() {
            Err(TryLockError::WouldBlock) => {
                own = self.planned.template.clone();
                &mut own
            }
            Ok(guard) => {
                spare = guard;
                &mut *spare
            }
            // Binding sets every address anew, so a panic leaves nothing wrong.
            Err(TryLockError::Poisoned(poisoned)) => {
                spare = poisoned.into_inner();
                &mut *spare
            }
        };
        run(plan)
    }

    /// Checks both sides, and gives the plan their addresses.
    #[inline]
    fn bind(
        &self,
        plan: &mut Plan,
        mut host: impl Iterator<Item = (Address, usize)>,
        view: &BufferView<'_>,
    ) -> Result<()> {
        let (side, sizes) = (view.side(), &self.planned.leaf_sizes);
        self.manager.engine.check_for(view)?;
        if *side.shape != self.planned.device_shape {
            return Err(self.wrong_buffer(view));
        }
        plan.bind(&side, |leaf| match host.next() {
            Some((start, len)) if len == sizes[leaf] => Ok(start),
            Some((_, len)) => Err(self.wrong_length(leaf, len)),
            None => Err(self.miscounted(leaf)),
        })?;
        host.next().map_or(Ok(()), |_| Err(self.miscounted(sizes.len() + 1)))
    }

    #[cold]
    fn wrong_buffer(&self, view: &BufferView<'_>) -> Error {
        let (prepared, given) = (self.planned.device_shape.brief(), view.shape().brief());
        Error::InvalidUse(format!(
            "the transfer was prepared for {prepared}, but the buffer is {given}"
        ))
    }

    #[cold]
    fn miscounted(&self, given: usize) -> Error {
        LiteralError::LeafCount { shape: self.planned.host_shape.clone(), given }.into()
    }

    #[cold]
    fn wrong_length(&self, leaf: usize, given: usize) -> Error {
        let (index, shape) = (
            leaf_index(&self.planned.host_shape, leaf),
            self.planned.host_shape.leaves()[leaf].clone(),
        );
        let cause = LeafError::ByteLength { expected: self.planned.leaf_sizes[leaf], given };
        LiteralError::Leaf { index, shape, cause }.into()
    }
}

#[inline]
fn destination(leaf: &mut [u8]) -> (Address, usize) {
    (Address::of_host(leaf.as_mut_ptr()), leaf.len())
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, device) = (self.planned.host_shape.brief(), self.planned.device_shape.brief());
        write!(f, "transfers between {host} and {device} on {}", self.manager.device())
    }
}
