//! Work for a stream that may be capturing a graph.

use crate::{Device, DeviceError, Op, RawStream};

impl Device {
    /// Puts each operation on a stream with a call of its own, and nothing else: no wait, no event and no query. So a
    /// stream that is capturing a graph records them all, which it would not do with a batch.
    ///
    /// After an error, the operations before the refused one are on the stream.
    ///
    /// # Safety
    /// The stream is a live one of this device, to which no other thread adds work meanwhile. Each operation meets
    /// [`Op`]'s rules, and its ranges are valid and free of conflicting use whenever it runs.
    pub unsafe fn enqueue_plain(&self, stream: RawStream, ops: &[Op]) -> Result<(), DeviceError> {
        let driver = self.driver();
        driver.check()?;
        // SAFETY: the caller's promise.
        let enqueue = |op: &Op| unsafe { driver.backend().enqueue(stream, &[*op]) };
        let enqueued = driver.enter(|| ops.iter().try_for_each(enqueue));
        enqueued.map_err(|refused| driver.observe(refused.fault).into())
    }
}
