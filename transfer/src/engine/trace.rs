//! One transfer's spans, NVTX range and share of the statistics. With nobody listening, only the counts remain.
//!
//! A subscriber is the user's code. A panic when it opens or enters a span fails the transfer before that step has
//! written anything. Its other panics are contained, since they come while a job is ending.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use bufferry_backend::runtime::contain_panic;
use bufferry_backend::{Event, nvtx};
use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span, field};

use super::{Engine, TraceSpan};
use crate::stats::{Counters, ROUTES};
use crate::{Operation, Route};

/// What a transfer is, for its span.
#[derive(Clone, Copy, Debug)]
pub(super) struct Subject<'a> {
    pub operation: Operation,
    pub step: Option<&'a str>,
    pub bytes: usize,
    pub leaves: usize,
}

/// Clones share the span.
#[derive(Clone, Debug, Default)]
pub(super) struct Trace(Option<Arc<Watched>>);

/// It ends when it is dropped.
#[derive(Debug)]
struct Watched {
    operation: Operation,
    span: Span,
    in_file: Option<TraceSpan>,
    _range: nvtx::Range,
    timer: Option<(Instant, Arc<Counters>)>,
    bytes: [AtomicUsize; ROUTES],
}

pub(super) struct Entered<'a>(Option<tracing::span::Entered<'a>>);

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(entered) = self.0.take() {
            contain_panic(|| drop(entered));
        }
    }
}

impl Trace {
    #[inline]
    pub fn new<'a>(engine: &Engine, subject: impl FnOnce() -> Subject<'a>) -> Self {
        let may_be_watched = Level::DEBUG <= LevelFilter::current() || Self::is_wanted(engine);
        if may_be_watched { Self::watched(engine, subject()) } else { Self(None) }
    }

    /// Whether anything but a subscriber watches.
    #[inline]
    fn is_wanted(engine: &Engine) -> bool {
        engine.options.timing || engine.trace_file.is_some() || nvtx::is_active()
    }

    fn watched(engine: &Engine, subject: Subject<'_>) -> Self {
        let Subject { operation, step, bytes, leaves } = subject;
        let device = &engine.device;
        let span = tracing::debug_span!(
            "transfer",
            direction = %operation,
            device = %device,
            step,
            bytes,
            leaves,
            route = field::Empty,
        );
        let watched = (!span.is_disabled() || Self::is_wanted(engine)).then(|| {
            let in_file = engine.trace_file.as_ref().map(|file| {
                let mut arguments = json!({ "bytes": bytes, "leaves": leaves });
                step.inspect(|step| arguments["step"] = json!(step));
                file.begin(&operation.to_string(), arguments)
            });
            let step = || step.map_or_else(String::new, |step| format!(" in {step}"));
            Arc::new(Watched {
                operation,
                span,
                in_file,
                _range: nvtx::range(|| {
                    format!("{operation} {device}: {bytes} bytes, {leaves} leaves{}", step())
                }),
                timer: engine
                    .options
                    .timing
                    .then(|| (Instant::now(), Arc::clone(&engine.counters))),
                bytes: Default::default(),
            })
        });
        Self(watched)
    }

    /// Enters the span, for as long as the host works on the transfer.
    #[inline]
    pub fn enter(&self) -> Entered<'_> {
        Entered(self.0.as_ref().map(|watched| watched.span.enter()))
    }

    #[inline]
    pub fn count(
        &self,
        engine: &Engine,
        operation: Operation,
        route: Route,
        bytes: usize,
        copies: usize,
    ) {
        engine.counters.add(operation, route, bytes, copies);
        if let Some(watched) = &self.0 {
            watched.bytes[route as usize].fetch_add(bytes, Ordering::Relaxed);
        }
    }

    /// Keeps the span open until the device has reached `last`, so that it covers the time on the bus.
    #[inline]
    pub fn keep_until(&self, engine: &Engine, last: Option<&Event>) {
        if let Some(watched) = &self.0 {
            engine.keep_until(last, Arc::clone(watched));
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let bytes = self.bytes.each_mut().map(|bytes| *bytes.get_mut());
        let used = Route::ALL.iter().zip(bytes).filter(|(_, bytes)| *bytes > 0);
        if let Some((started, counters)) = &self.timer {
            let (took, total) = (started.elapsed(), bytes.iter().sum::<usize>() as f64);
            for (route, bytes) in used.clone() {
                counters.add_time(self.operation, *route, took.mul_f64(bytes as f64 / total));
            }
        }
        let span = std::mem::replace(&mut self.span, Span::none());
        let routes = || Vec::from_iter(used.clone().map(|(route, _)| route.to_string())).join("+");
        if let Some(mut in_file) = self.in_file.take() {
            in_file.results["route"] = routes().into();
        }
        if !span.is_disabled() {
            contain_panic(|| _ = span.record("route", routes()));
        }
        contain_panic(|| drop(span));
    }
}
