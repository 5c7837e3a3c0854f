//! A transfer that other code carries out.

use std::task::Poll;

use bufferry_backend::Device;

use super::{CancelToken, DefinitionEvent, Label, Promise, Transfer, Work};
use crate::Result;

/// The working end of a [`Transfer`] that other code carries out, such as a network engine. Dropping it
/// [abandons](crate::Error::Abandoned) the transfer.
///
/// ```
/// use bufferry::{Device, Error, ExternalTransfer};
///
/// let (transfer, work) = ExternalTransfer::new(&Device::open_default()?);
/// transfer.cancel();
/// assert!(work.is_cancelled());
/// work.finish(Err(Error::Cancelled));
/// assert!(matches!(transfer.wait(), Err(Error::Cancelled)));
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Debug)]
pub struct ExternalTransfer {
    done: Promise,
    cancel: CancelToken,
}

impl ExternalTransfer {
    /// The user's handle, whose callbacks run on `device`'s callback thread, and its working end.
    pub fn new(device: &Device) -> (Transfer, Self) {
        let (done, cancel) = (Promise::by_user(Label::new(Work::External)), CancelToken::new());
        let event = DefinitionEvent::new(device, [done.completion().clone()].into());
        (Transfer::new(event.of_job(&cancel)), Self { done, cancel })
    }

    /// Whether the user has [cancelled](Transfer::cancel) it. The work must then end soon, with no help from the user.
    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_cancelled()
    }

    /// Resolves once it [is cancelled](Self::is_cancelled).
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + use<> {
        let never = self.cancel.clone().guard::<()>(|_| Poll::Pending);
        async move { _ = never.await }
    }

    /// Gives the transfer its outcome. Only the first call counts.
    pub fn finish(&self, outcome: Result<()>) {
        self.done.settle(outcome);
    }
}
