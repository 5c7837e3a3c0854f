//! `Endpoint.offer` and `bufferry.Offer`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bufferry_remote::{self as remote, Terms};
use pyo3::prelude::*;

use super::structure::Structure;
use super::ticket::{self, Ticket};
use crate::array::Array;
use crate::dtype::Cast;
use crate::error::Result;
use crate::manager::Manager;
use crate::pending::Pending;
use crate::source::Input;
use crate::storage::{Borrower, Locked};
use crate::tree::Tree;
use crate::{copy, upload, wait};

#[pyclass(frozen, module = "bufferry")]
pub struct Offer {
    #[pyo3(get)]
    ticket: Py<Ticket>,
    manager: Py<Manager>,
    standing: Arc<Standing>,
}

/// An offer as its arrays' loans see it. It lasts until the offer's end, even if Python drops the handle.
pub struct Standing {
    offer: remote::Offer,
    is_withdrawn: AtomicBool,
    token: Arc<()>,
}

impl Standing {
    /// Whether a write would wait for pulls that may never come. After a withdrawal it follows only those under way.
    pub fn takes_pulls(&self) -> bool {
        !self.is_withdrawn.load(Ordering::Relaxed) && self.offer.event().status().is_none()
    }
}

#[pymethods]
impl Offer {
    fn withdraw(&self) -> Result<()> {
        self.manager.get().0.device().check_process()?;
        self.standing.offer.withdraw();
        self.standing.is_withdrawn.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn has_ended(&self) -> Result<bool> {
        Ok(self.standing.offer.event().status().transpose()?.is_some())
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        wait::for_outcome(py, self.standing.offer.event(), wait::deadline(timeout)?)
    }
}

pub fn offer(
    endpoint: &remote::Endpoint,
    manager: &Bound<'_, Manager>,
    tree: &Bound<'_, PyAny>,
    terms: Terms,
) -> Result<Offer> {
    let (py, tree) = (tree.py(), Tree::new(tree)?);
    let structure = Structure::of_tree(&tree)?;
    // Before there is an offer that nobody could pull.
    ticket::json(&structure)?;

    let (mut given, mut pending) = (Vec::new(), Pending::default());
    let arrays = tree.try_map(|leaf| match Input::of(leaf, manager)? {
        Input::Host(array) => upload::shared_if_possible(manager, array, &mut Vec::new()),
        Input::Array(array) => {
            let offered = within_reach(&array, manager, &mut pending);
            given.push(array);
            offered
        }
    })?;
    pending.finish(py, false)?;

    let is_leaf = tree.is_leaf();
    let standing = wait::for_memory_unlocked(py, None, || {
        let locked = Locked::new(arrays.iter().chain(&given).map(|array| &*array.leaf))?;
        let views = arrays.iter().map(|array| array.to_read(locked.buffer(&array.leaf)));
        let mut views = views.collect::<Result<Vec<_>>>()?;
        let endpoint = endpoint.with_deadline(wait::at_once());
        let offer = match is_leaf {
            true => endpoint.offer(views.remove(0), terms),
            false => endpoint.offer_all(views, terms),
        }?;
        let standing =
            Arc::new(Standing { offer, is_withdrawn: false.into(), token: Arc::default() });
        // Also those that were copied, so that the rule for writes has no exception.
        for array in &given {
            array.lend(Borrower::Offer(Arc::downgrade(&standing)), &standing.token);
        }
        Ok(standing)
    })?;
    let kept = Arc::clone(&standing);
    standing.offer.event().on_ready(move |_| drop(kept));

    let ticket = Ticket { inner: standing.offer.ticket().clone(), structure };
    Ok(Offer { ticket: Py::new(py, ticket)?, manager: manager.clone().unbind(), standing })
}

/// The array, or else a copy: on the manager's device, and with a view that has just its own dimensions.
fn within_reach(
    array: &Array,
    manager: &Bound<'_, Manager>,
    pending: &mut Pending,
) -> Result<Array> {
    if let Some(array) = array.squeezed().filter(|array| array.is_on(manager.get())) {
        return Ok(array);
    }
    let (copy, transfer) = copy::to_new(array, manager, Cast::default())?;
    pending.add_copy(array, transfer);
    Ok(copy)
}
