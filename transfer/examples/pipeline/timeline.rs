//! Turns bufferry's spans into a trace that Perfetto opens, with a track for launches and for each direction.
//!
//! A span lasts from its call until the device has finished the work.

use std::fmt::Debug;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use crate::Result;

pub struct Timeline {
    path: PathBuf,
    file: File,
    events: Arc<Mutex<Vec<Value>>>,
}

impl Timeline {
    pub fn start(path: &Path) -> Result<Self> {
        let file = File::create(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let events = Arc::default();
        let recorder = Recorder { origin: Instant::now(), events: Arc::clone(&events) };
        tracing::subscriber::set_global_default(Registry::default().with(recorder))?;
        Ok(Self { path: path.into(), file, events })
    }

    pub fn finish(self) -> Result<()> {
        let events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        let mut file = BufWriter::new(&self.file);
        let written = serde_json::to_writer(&mut file, &*events).map_err(Into::into);
        written
            .and_then(|()| file.flush())
            .map_err(|error| format!("{}: {error}", self.path.display()).into())
    }
}

struct Recorder {
    origin: Instant,
    events: Arc<Mutex<Vec<Value>>>,
}

struct OpenSpan {
    began: Instant,
    fields: Map<String, Value>,
}

impl Visit for OpenSpan {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl Layer<Registry> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let mut open = OpenSpan { began: Instant::now(), fields: Map::new() };
        attributes.record(&mut open);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(open);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        if let Some(span) = context.span(id)
            && let Some(open) = span.extensions_mut().get_mut::<OpenSpan>()
        {
            values.record(open);
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, Registry>) {
        let Some(span) = context.span(&id) else { return };
        let Some(OpenSpan { began, fields }) = span.extensions_mut().remove() else { return };
        let name = fields.get("direction").and_then(Value::as_str).unwrap_or(span.name());
        let mut events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        // Asynchronous slices may overlap, and those of one name share a track.
        let slice = events.len();
        events.extend([("b", began), ("e", Instant::now())].map(|(phase, time)| {
            let micros = (time - self.origin).as_secs_f64() * 1e6;
            json!({
                "name": name, "cat": "bufferry", "ph": phase, "ts": micros,
                "pid": 1, "tid": 1, "id2": { "local": slice }, "args": fields,
            })
        }));
    }
}
