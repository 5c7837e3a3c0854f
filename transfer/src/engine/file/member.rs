//! The job of one leaf of a tensor.
//!
//! Several lanes work for it at once, so each locks it only to tell it what it has done.

use std::sync::Arc;

use bufferry_backend::Event;
use bufferry_backend::runtime::Mutex;

use crate::engine::Engine;
use crate::engine::download::Part;
use crate::engine::job::Job;
use crate::engine::leg::{Dma, Leg};
use crate::error::TensorName;
use crate::order::{Blame, CancelToken, Completion, Issued, WaitMode};
use crate::plan::file::Share;
use crate::plan::{Direction, Plan};
use crate::{Error, Operation, Result, Route, StoredTensor};

pub(super) struct Member {
    pub share: Share,
    pub engine: Arc<Engine>,
    pub name: Arc<TensorName>,
    job: Mutex<Job>,
    failure: Mutex<Option<Error>>,
}

/// A lane's own job, for one leg. However the leg ends, dropping this gives the member all that was issued.
struct Errand<'a> {
    member: &'a Member,
    job: Job,
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        self.member.job.lock().touched |= self.job.touched;
        self.job.issued.iter().for_each(|Issued { event, .. }| self.member.note(event));
    }
}

impl Member {
    pub fn new(tensor: &StoredTensor, share: Share, mut job: Job, cancel: &CancelToken) -> Self {
        job.cancel = cancel.clone();
        let (engine, name) = (Arc::clone(&job.engine), Arc::new(TensorName::of(tensor)));
        Self { share, engine, name, job: Mutex::new(job), failure: Mutex::default() }
    }

    pub fn completions(&self) -> Vec<Completion> {
        self.job.lock().completions().cloned().collect()
    }

    /// Whether all earlier work on its leaf is over. No lane has it yet.
    pub fn follows_nothing(&mut self) -> bool {
        self.job.get_mut().dependencies.is_open()
    }

    pub async fn wait_for_earlier_work(&mut self) -> Result<()> {
        let job = self.job.get_mut();
        job.wait_for_records().await?;
        job.wait_for_dependencies().await?;
        job.dependencies.producers_outcome(job.mode).await
    }

    /// Sets its bytes to zero, and waits for that, since its bands may go on other streams.
    pub async fn zero(&self) -> Result<()> {
        // SAFETY: zeros have no host side.
        unsafe { self.upload(self.share.zeros()) }.await?;
        let issued = self.job.lock().issued.clone();
        for issued in issued {
            issued.outcome(WaitMode::Async).await?;
        }
        Ok(())
    }

    /// Stages and issues an upload.
    ///
    /// # Safety
    /// The plan is its share's, and the earlier work on the leaf has stopped. No other lane has those bytes of the
    /// leaf, and the host side outlasts the future.
    pub async unsafe fn upload(&self, plan: Plan) -> Result<()> {
        let Errand { job, .. } = &mut self.errand()?;
        // SAFETY: the caller's promise. The member's job holds the leaf, and is told of the copies.
        let mut leg =
            unsafe { Leg::upload(&self.engine, &job.tree.clone(), plan, Dma::Never, job) };
        leg.acquire(job).await?;
        leg.send_whole(job).await
    }

    /// Returns once the host side has been written.
    ///
    /// # Safety
    /// As for an [`upload`](Self::upload), and nothing else uses the host side.
    pub async unsafe fn download(&self, plan: Plan) -> Result<()> {
        let Errand { job, .. } = &mut self.errand()?;
        // SAFETY: as for an upload.
        let mut leg =
            unsafe { Leg::new(&self.engine, Direction::FromDevice, &job.tree, plan, Dma::Never) };
        leg.download(job, Part::OfCopy).await
    }

    fn errand(&self) -> Result<Errand<'_>> {
        self.engine.device.check()?;
        let job = self.job.lock();
        let job =
            Job::detached(&self.engine, job.tree.clone(), job.trace.clone(), job.cancel.clone());
        Ok(Errand { member: self, job })
    }

    /// Call this before a lane itself moves bytes of the leaf.
    pub fn begin(&self, operation: Operation, route: Route, bytes: usize) -> Result<()> {
        self.engine.device.check()?;
        let mut job = self.job.lock();
        job.touch()?;
        job.trace.count(&self.engine, operation, route, bytes, 1);
        Ok(())
    }

    /// Makes a submission its job's own.
    pub fn note(&self, event: &Event) {
        self.job.lock().note_with(event.clone(), || Blame::Tensor(Arc::clone(&self.name)));
    }

    pub fn has_failed(&self) -> bool {
        self.failure.lock().is_some()
    }

    pub fn fail(&self, error: &Error) {
        self.failure.lock().get_or_insert_with(|| error.clone());
    }

    /// Unless it has failed, all its bytes have been moved or issued.
    pub fn finish(&mut self) {
        self.job.get_mut().finish(self.failure.get_mut().take().map_or(Ok(()), Err));
    }
}

impl Drop for Member {
    /// This does nothing after [`finish`](Self::finish).
    fn drop(&mut self) {
        self.job.get_mut().finish(Err(Error::Cancelled));
    }
}
