//! One transfer's span, NVTX range and share of the statistics. With nobody listening, only the counts remain.

use std::sync::Arc;
use std::time::Instant;

use bufferry_backend::{Event, nvtx};
use tracing::{Span, field};

use super::stats::ROUTES;
use super::{Counters, Operation, Route};
use crate::core::Core;

/// What a transfer is, for its span.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subject<'a> {
    pub operation: Operation,
    pub step: Option<&'a str>,
    pub bytes: usize,
    pub leaves: usize,
}

/// The default counts nothing, for the inner parts of a transfer that is counted as a whole.
#[derive(Debug, Default)]
pub(crate) struct Trace {
    operation: Option<Operation>,
    watched: Option<Box<Watched>>,
}

/// It ends when it is dropped.
#[derive(Debug)]
struct Watched {
    span: Span,
    _range: nvtx::Range,
    timer: Option<(Instant, Operation, Arc<Counters>)>,
    bytes: [usize; ROUTES],
}

impl Trace {
    #[inline]
    pub fn new(core: &Core, subject: Subject<'_>) -> Self {
        let Subject { operation, step, bytes, leaves } = subject;
        let device = &core.device;
        let span = tracing::debug_span!(
            "transfer",
            direction = %operation,
            device = %device,
            step,
            bytes,
            leaves,
            route = field::Empty,
        );
        let watched =
            (!span.is_disabled() || core.options.timing || nvtx::is_active()).then(|| {
                let step = || step.map_or_else(String::new, |step| format!(" in {step}"));
                Box::new(Watched {
                    span,
                    _range: nvtx::range(|| {
                        format!("{operation} {device}: {bytes} bytes, {leaves} leaves{}", step())
                    }),
                    timer: core
                        .options
                        .timing
                        .then(|| (Instant::now(), operation, Arc::clone(&core.counters))),
                    bytes: [0; ROUTES],
                })
            });
        Self { operation: Some(operation), watched }
    }

    /// The span to enter while the host works on the transfer.
    #[inline]
    pub fn span(&self) -> Span {
        self.watched.as_ref().map_or_else(Span::none, |watched| watched.span.clone())
    }

    #[inline]
    pub fn count(&mut self, core: &Core, route: Route, bytes: usize, copies: usize) {
        let Some(operation) = self.operation else { return };
        core.counters.add(operation, route, bytes, copies);
        if let Some(watched) = &mut self.watched {
            watched.bytes[route as usize] += bytes;
        }
    }

    /// Closes the span once the device has reached `last`, so that it covers the time on the bus.
    pub fn finish(&mut self, core: &Core, last: Option<&Event>) {
        if let Some(watched) = self.watched.take() {
            core.keep_until(last, watched);
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let used = Route::ALL.iter().zip(self.bytes).filter(|(_, bytes)| *bytes > 0);
        if !self.span.is_disabled() {
            let names: Vec<_> = used.clone().map(|(route, _)| route.to_string()).collect();
            self.span.record("route", names.join("+"));
        }
        if let Some((started, operation, counters)) = &self.timer {
            let (took, total) = (started.elapsed(), self.bytes.iter().sum::<usize>() as f64);
            used.for_each(|(route, bytes)| {
                counters.add_time(*operation, *route, took.mul_f64(bytes as f64 / total))
            });
        }
    }
}
