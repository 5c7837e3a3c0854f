//! Transfers that are planned once for a pair of shapes, and then given only memory.

use std::fmt;
use std::sync::Mutex;

use bufferry_backend::Address;
use bufferry_literal::{LeafError, Literal, LiteralError, OwnedLiteral};
use bufferry_shape::Shape;

use crate::buffer::Place;
use crate::error::leaf_index;
use crate::host::Keeper;
use crate::plan::{Conversion, LeafCopy, Plan};
use crate::{BufferView, BufferViewMut, Error, Result, Transfer, TransferManager};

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
pub struct Prepared {
    manager: TransferManager,
    host_shape: Shape,
    device_shape: Shape,
    leaves: Box<[Sizes]>,
    /// The plan, but for its addresses.
    blank: Plan,
    /// A copy of `blank` to aim. A call that finds it in use makes its own.
    spare: Mutex<Plan>,
}

#[derive(Clone, Copy, Default)]
struct Sizes {
    host: usize,
    device: usize,
}

impl TransferManager {
    /// Plans transfers between dense host memory of one static shape and buffers of another. The two may differ in
    /// layout alone.
    pub fn prepare(&self, host_shape: &Shape, device_shape: &Shape) -> Result<Prepared> {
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
        host_shape.check_compatible(device_shape).map_err(|mismatch| Error::Mismatch {
            index: mismatch.index,
            from: mismatch.left,
            to: mismatch.right,
        })?;

        let mut leaves = vec![Sizes::default(); host_shape.leaf_count()];
        let mut blank = Plan::default();
        for (leaf, (host, device)) in
            host_shape.leaves().iter().zip(device_shape.leaves()).enumerate()
        {
            let Some((host, device)) = host.as_array().zip(device.as_array()) else { continue };
            let (host_len, len) = (host.host_byte_size(), device.payload_byte_size());
            let refused = |cause| Error::Relayout { index: leaf_index(device_shape, leaf), cause };
            let relayout = (host.layout() != device.layout())
                .then(|| self.0.plans.get(host, None, device).map_err(refused))
                .transpose()?;
            let conversion = relayout
                .filter(|plan| !plan.is_copy())
                .map(|plan| Box::new(Conversion::Relayout { plan, host_len }));
            let copy = LeafCopy::plain(leaf, Address::default(), &Place::default(), 0, len);
            blank.push(LeafCopy { conversion, ..copy });
            leaves[leaf] = Sizes { host: host_len, device: len };
        }
        Ok(Prepared {
            manager: self.clone(),
            host_shape,
            device_shape: device_shape.clone(),
            leaves: leaves.into(),
            spare: Mutex::new(duplicate(&blank)),
            blank,
        })
    }
}

fn duplicate(plan: &Plan) -> Plan {
    Plan { copies: plan.copies.clone(), dynamic: None, ..*plan }
}

impl Prepared {
    /// The shape of the host side.
    pub fn host_shape(&self) -> &Shape {
        &self.host_shape
    }

    /// The shape, with its layouts, that a buffer must have.
    pub fn device_shape(&self) -> &Shape {
        &self.device_shape
    }

    /// The length of each leaf's slice.
    #[inline]
    pub fn leaf_sizes(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.leaves.iter().map(|sizes| sizes.host)
    }

    /// As [`TransferManager::to_device_into`], from memory that is borrowed for the call.
    /// A later failure goes to the leaves' definition events.
    #[inline]
    pub fn to_device_into<'a, 'b>(
        &self,
        leaves: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<()> {
        let (core, leaves, mut to) = (&self.manager.0, leaves.into_iter(), to.into());
        self.with_plan(|plan| {
            let host = leaves.clone().map(|leaf| (Address::of_host(leaf.as_ptr()), leaf.len()));
            self.aim(plan, host, &to.as_view())?;
            let (gate, mut trace) = core.begin_upload(&mut to, plan, None)?;
            if core.can_upload_inline(plan, &gate) {
                // SAFETY: the slices outlive this call.
                return unsafe { core.upload_inline(&mut to, plan, &mut trace) };
            }
            let source = Literal::from_bytes(&self.host_shape, leaves)?;
            core.upload_in_flight(source.into(), to, duplicate(plan), gate, trace).map(drop)
        })
    }

    /// As [`TransferManager::from_device_into`]: it waits for the data.
    #[inline]
    pub fn from_device_into<'a, 'b>(
        &self,
        from: impl Into<BufferView<'b>>,
        leaves: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        let (core, from) = (&self.manager.0, from.into());
        self.with_plan(|plan| {
            self.aim(plan, leaves.into_iter().map(destination), &from)?;
            let (gate, mut trace) = core.begin_download(&from, plan, None)?;
            // SAFETY: we borrow the slices exclusively until this returns.
            unsafe {
                match core.can_download_inline(plan, &gate) {
                    true => core.download_inline(&from, plan, &mut trace),
                    false => core.download_in_flight(&from, duplicate(plan), gate, trace),
                }
            }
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
        let (from, mut plan) = (from.into(), duplicate(&self.blank));
        self.aim(&mut plan, leaves.into_iter().map(destination), &from)?;
        // SAFETY: the caller's promise.
        let done = unsafe { self.manager.0.start_download(&from, plan, Keeper::scoped(), None) }?;
        Ok(Transfer::new(done, ()))
    }

    #[inline]
    fn with_plan(&self, run: impl FnOnce(&mut Plan) -> Result<()>) -> Result<()> {
        let (mut spare, mut own);
        let plan = match self.spare.try_lock() {
            Ok(guard) => {
                spare = guard;
                &mut *spare
            }
            Err(_) => {
                own = duplicate(&self.blank);
                &mut own
            }
        };
        run(plan)
    }

    /// Checks both sides, and gives the plan their addresses.
    #[inline]
    fn aim(
        &self,
        plan: &mut Plan,
        mut host: impl Iterator<Item = (Address, usize)>,
        view: &BufferView<'_>,
    ) -> Result<()> {
        self.manager.0.check_for(view)?;
        if *view.shape() != self.device_shape {
            return Err(self.wrong_buffer(view));
        }
        let (first, offset) = (view.leaves().start, view.offset());
        let (mut copies, mut previous) = (plan.copies.iter_mut(), None::<&Place>);
        (plan.has_host_leaves, plan.has_device_leaves) = (false, false);
        for (leaf, (sizes, place)) in self.leaves.iter().zip(view.places()).enumerate() {
            let (start, len) = host.next().ok_or_else(|| self.miscounted(leaf))?;
            if len != sizes.host {
                return Err(self.wrong_length(leaf, len));
            }
            let Some(copy) = (sizes.device > 0).then(|| copies.next()).flatten() else { continue };
            let same_block =
                previous.replace(place).is_some_and(|previous| previous.shares_memory_with(place));
            let aimed = LeafCopy::plain(first + leaf, start, place, offset, sizes.device);
            *copy = LeafCopy { conversion: copy.conversion.take(), same_block, ..aimed };
            plan.has_host_leaves |= copy.is_host_leaf();
            plan.has_device_leaves |= !copy.is_host_leaf();
        }
        host.next().map_or(Ok(()), |_| Err(self.miscounted(self.leaves.len() + 1)))
    }

    #[cold]
    fn wrong_buffer(&self, view: &BufferView<'_>) -> Error {
        let (prepared, given) = (self.device_shape.brief(), view.shape().brief());
        Error::InvalidUse(format!(
            "the transfer was prepared for {prepared}, but the buffer is {given}"
        ))
    }

    #[cold]
    fn miscounted(&self, given: usize) -> Error {
        LiteralError::LeafCount { shape: self.host_shape.clone(), given }.into()
    }

    #[cold]
    fn wrong_length(&self, leaf: usize, given: usize) -> Error {
        let (index, shape) =
            (leaf_index(&self.host_shape, leaf), self.host_shape.leaves()[leaf].clone());
        let cause = LeafError::ByteLength { expected: self.leaves[leaf].host, given };
        LiteralError::Leaf { index, shape, cause }.into()
    }
}

#[inline]
fn destination(leaf: &mut [u8]) -> (Address, usize) {
    (Address::of_host(leaf.as_mut_ptr()), leaf.len())
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, device) = (self.host_shape.brief(), self.device_shape.brief());
        write!(f, "transfers between {host} and {device} on {}", self.manager.device())
    }
}
