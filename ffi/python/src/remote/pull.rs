//! `Endpoint.pull` and `Endpoint.pull_into`.

use std::sync::Arc;
use std::time::Instant;

use bufferry::{ArrayShape, BufferViewMut, Region, RemoteError, Shape, Transfer};
use bufferry_remote as remote;
use pyo3::prelude::*;

use super::sharing::Sharing;
use super::ticket::Ticket;
use crate::array::Array;
use crate::dtype::{self, Cast};
use crate::error::{Failure, Result};
use crate::like::Framework;
use crate::manager::Manager;
use crate::source::from_dlpack;
use crate::storage::Locked;
use crate::tree::Tree;
use crate::{cancel, copy, download, wait};

pub struct Pull<'a, 'py> {
    pub endpoint: &'a remote::Endpoint,
    pub manager: &'a Bound<'py, Manager>,
    pub ticket: &'a Ticket,
    pub deadline: Instant,
    pub non_blocking: bool,
}

impl<'py> Pull<'_, 'py> {
    pub fn to_new(&self, like: Option<Framework>) -> Result<Bound<'py, PyAny>> {
        if like.is_some() && self.non_blocking {
            return Err(Failure::invalid(
                "a framework's array cannot report a failed pull, so like goes without non_blocking",
            ));
        }
        let (py, tree) = (self.manager.py(), self.ticket.tree(self.manager.py())?);
        let arrays = self.allocate(self.ticket.arrays()?)?;
        let pull = self.start(&arrays)?;
        match self.non_blocking {
            true => cancel::note(&arrays, pull.event()),
            false => wait::finish(py, &pull)?,
        }

        let is_download = like == Some(Framework::NumPy) && self.manager.get().is_cuda();
        let (like, blame) = (like.filter(|_| !is_download), |leaf, why| tree.blame(leaf, why));
        let pulled = tree.rebuild(py, Framework::give_all(like, py, arrays.into_iter(), blame)?)?;
        if is_download { download::from_device(&pulled, None) } else { Ok(pulled) }
    }

    pub fn over(&self, out: &Bound<'py, PyAny>) -> Result<()> {
        let tree = self.ticket.tree(out.py())?;
        let mut places = tree.leaves_of(out)?.into_iter().zip(self.ticket.arrays()?);
        // All are checked before the offer is asked, since that uses up one of its pulls.
        let targets = tree.try_map(|_| {
            let (object, offered) = places.next().expect("one for each leaf");
            self.target(&object, offered.as_array().expect("a ticket's leaves are arrays"))
        })?;
        let is_tied = self.find_ties(&tree, &targets)?;

        // A tied array is copied after the one that it is tied to, so the last of them wins.
        let direct = targets.iter().zip(&is_tied);
        let direct = Vec::from_iter(direct.map(|(to, tied)| self.direct(to).filter(|_| !tied)));
        let others = Vec::from_iter((0..targets.len()).filter(|&at| direct[at].is_none()));
        let between = self.allocate(
            others.iter().map(|&at| Ok(targets[at].row_major()?.into())).collect::<Result<_>>()?,
        )?;
        let mut spare = between.iter().cloned();
        let landings =
            Vec::from_iter(direct.into_iter().filter_map(|to| to.or_else(|| spare.next())));

        let copies = between.into_iter().zip(others).map(|(from, at)| LastCopy {
            from,
            to: &targets[at],
            is_tied: is_tied[at],
        });
        let (foreign, queued): (Vec<_>, Vec<_>) =
            copies.partition(|copy| copy.to.leaf.storage.is_foreign && !self.non_blocking);
        self.pull_and_queue(&landings, &queued)?;
        self.copy_to_foreign(&foreign)
    }

    /// Whether each array has just the bytes of an earlier one. It refuses all other sharing.
    fn find_ties(&self, tree: &Tree<'py>, targets: &[Array]) -> Result<Vec<bool>> {
        let refusal = |at, why: &str| Err(tree.blame(at, Failure::invalid(why)));
        let ties = match self.manager.py().detach(|| Sharing::of(targets))? {
            Sharing::Ties(ties) => ties,
            Sharing::Overlap(at) => {
                return refusal(at, "it shares bytes with an earlier array of out");
            }
        };
        let is_unordered = |&at: &usize| {
            ties[at].is_some_and(|first| !Arc::ptr_eq(&targets[first].leaf, &targets[at].leaf))
        };
        match (0..ties.len()).find(is_unordered) {
            Some(at) if self.non_blocking => refusal(
                at,
                "it shares bytes with an earlier array of out, and only a blocking pull can order two imports",
            ),
            _ => Ok(ties.iter().map(Option::is_some).collect()),
        }
    }

    /// Starts the pull with these copies behind it, so that its failure reaches their arrays.
    fn pull_and_queue(&self, landings: &[Array], copies: &[LastCopy<'_>]) -> Result<()> {
        let (py, pull, mut started) = (self.manager.py(), self.start(landings)?, Vec::new());
        let queued = copies.iter().try_for_each(|copy| copy.start(py, &mut started));
        // The copies come first, or they would fail with their sources.
        let steps = || started.iter().chain([&pull]);
        let cancel = || steps().for_each(Transfer::cancel);
        queued.inspect_err(|_| cancel())?;
        if self.non_blocking {
            let written = landings.iter().chain(copies.iter().map(|copy| copy.to));
            cancel::note_steps(written, || steps().map(|step| step.event().clone()).collect());
            return Ok(());
        }
        let outcome = wait::for_outcome(py, pull.event(), None).and_then(|()| self.wait(&started));
        // Only on a signal. After a failure, a cancelled copy would leave old values that read as good.
        if let Err(Failure::Python(_)) = outcome {
            cancel();
        }
        outcome
    }

    /// No event orders these for their library, so they start only once all has landed, and none outlasts the call.
    fn copy_to_foreign(&self, copies: &[LastCopy<'_>]) -> Result<()> {
        copies.chunk_by(|_, next| !next.is_tied).try_for_each(|apart| {
            let (py, mut started) = (self.manager.py(), Vec::new());
            let outcome = apart.iter().try_for_each(|copy| copy.start(py, &mut started));
            outcome.and_then(|()| self.wait(&started)).inspect_err(|_| wait::stop(py, &started))
        })
    }

    /// The array that a leaf of `out` stands for, if it fits and may be written.
    fn target(&self, object: &Bound<'py, PyAny>, offered: &ArrayShape) -> Result<Array> {
        if self.non_blocking && !object.is_exact_instance_of::<Array>() {
            return Err(Failure::invalid(
                "a framework's array cannot wait for a pull, so non_blocking takes only bufferry.Arrays",
            ));
        }
        let to = from_dlpack(object, Some(false), None)?;
        if (to.element(), to.dimensions()) != (offered.element_type(), offered.dimensions()) {
            let (name, wanted) = (dtype::name(offered.element_type()), offered.dimensions());
            let (own, found) = (dtype::name(to.element()), to.dimensions());
            return Err(Failure::invalid(format!(
                "out is {own}{found:?}, but the offer has {name}{wanted:?}"
            )));
        }
        match to.write(|view| Ok(view.as_view().is_frozen()?))? {
            true => Err(Failure::invalid("out is read-only")),
            false => Ok(to),
        }
    }

    /// The array as NIXL may write it, or `None` if its data goes through a temporary one.
    ///
    /// A read cannot be called back, and may land after its pull has failed. Our own later writes follow it, but
    /// another library's would not.
    fn direct(&self, to: &Array) -> Option<Array> {
        to.squeezed().filter(|to| to.is_on(self.manager.get()) && !to.leaf.storage.is_foreign)
    }

    fn allocate(&self, arrays: Vec<Shape>) -> Result<Vec<Array>> {
        let (py, transfers) = (self.manager.py(), &self.manager.get().0);
        let shape = transfers.device_shape(&Shape::tuple(arrays)?)?;
        let allocate = |end| Ok(transfers.with_deadline(end).allocate(&shape)?);
        let buffer = wait::for_memory_until(py, Some(self.deadline), allocate).map_err(too_late)?;
        Ok(Array::all_of(self.manager, buffer).collect())
    }

    /// Starts to pull into an array for each of the ticket's. They share no byte.
    fn start(&self, arrays: &[Array]) -> Result<Transfer> {
        let Self { endpoint, ticket, deadline, .. } = *self;
        let transfer = wait::for_memory_unlocked(self.manager.py(), Some(deadline), || {
            let locked = Locked::new(arrays.iter().map(|array| &*array.leaf))?;
            let views = arrays.iter().map(|array| {
                let buffer = locked.buffer(&array.leaf);
                array.check_loans(buffer, true)?;
                // SAFETY: the lock keeps other calls away, and this one writes no byte twice.
                array.leaf.view_mut(unsafe { BufferViewMut::shared(buffer) }, array.regions())
            });
            let views = views.collect::<Result<Vec<_>>>()?;
            Ok(endpoint.with_deadline(wait::at_once().min(deadline)).pull_into_all(
                &ticket.inner,
                views,
                deadline,
            )?)
        });
        transfer.map_err(too_late)
    }

    fn wait(&self, copies: &[Transfer]) -> Result<()> {
        let (py, deadline) = (self.manager.py(), Some(self.deadline));
        let mut events = copies.iter().map(Transfer::event);
        events.try_for_each(|event| wait::for_outcome(py, event, deadline)).map_err(too_late)
    }
}

/// From a temporary array to its place in `out`.
struct LastCopy<'a> {
    from: Array,
    to: &'a Array,
    /// Whether an earlier array of `out` has the same bytes.
    is_tied: bool,
}

impl LastCopy<'_> {
    fn start(&self, py: Python<'_>, started: &mut Vec<Transfer>) -> Result<()> {
        let from = self.from.recast(Region::reshape(self.to.view_dimensions()))?;
        started.push(copy::over(py, &from, self.to, Cast::default())?);
        Ok(())
    }
}

/// A wait that ends at the pull's deadline fails the pull.
fn too_late(failure: Failure) -> Failure {
    if failure.is_timeout() { RemoteError::Deadline.into() } else { failure }
}
