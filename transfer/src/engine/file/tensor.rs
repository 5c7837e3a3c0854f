//! A tensor on its way, and the jobs of the leaves that have shares of it.

use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_backend::runtime::Mutex;
use bufferry_literal::checkpoint::{Checksum, Reader, Summary};
use bufferry_literal::{LeafError, LiteralError};

use super::ending::Ending;
use super::member::Member;
use crate::plan::Segment;
use crate::plan::file::{Band, Bands};
use crate::{CheckpointProblem, Error, Result, StoredTensor};

/// A tensor that has been cut into bands, and has yet to start.
pub(super) struct Cut {
    /// Among its checkpoint's tensors.
    pub position: usize,
    pub stored: StoredTensor,
    pub members: Vec<Member>,
    pub bands: Bands,
}

/// Dropping it, after its last band, ends its jobs.
pub(super) struct Tensor {
    position: usize,
    pub stored: StoredTensor,
    /// `None` in a save.
    pub reader: Option<Arc<Reader>>,
    pub bands: Bands,
    pub members: Vec<Member>,
    /// The earlier work on its leaves has stopped.
    is_ready: bool,
    state: Mutex<State>,
    // Declared last, so that the whole ends after its jobs.
    pub ending: Arc<Ending>,
}

#[derive(Default)]
struct State {
    bands_done: usize,
    /// One for each band, if the file has checksums.
    checksums: Vec<Checksum>,
    dynamic_sizes: Vec<i32>,
}

impl Tensor {
    pub fn new(cut: Cut, reader: Option<Arc<Reader>>, ending: &Arc<Ending>) -> Self {
        let Cut { position, stored, members, bands } = cut;
        let checksums =
            vec![Checksum::default(); if stored.has_checksum() { bands.len() } else { 0 }];
        let (state, ending) =
            (Mutex::new(State { checksums, ..State::default() }), Arc::clone(ending));
        Self { position, stored, reader, bands, members, is_ready: false, state, ending }
    }

    pub fn byte_count(&self) -> u64 {
        self.bands.byte_count(&self.stored)
    }

    /// [`get_ready`](Self::get_ready), if that has nothing to wait for. It says whether it has.
    pub fn try_get_ready(&mut self) -> bool {
        self.is_ready = self.members.iter_mut().all(Member::follows_nothing);
        self.is_ready
    }

    /// Waits for the earlier work on its leaves.
    pub async fn get_ready(&mut self) {
        for position in 0..self.members.len() {
            let waited = self.members[position].wait_for_earlier_work().await;
            waited.unwrap_or_else(|error| self.fail_member(&self.members[position], error));
        }
        self.is_ready = true;
    }

    /// Whether a leaf has padding that no band would write.
    pub fn needs_zeros(&self) -> bool {
        self.reader.is_some() && self.bands.len() > 1 && self.padded_members().next().is_some()
    }

    pub async fn zero(&self) {
        for member in self.padded_members() {
            member.zero().await.unwrap_or_else(|error| self.fail_member(member, error));
        }
    }

    fn padded_members(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.share.has_padding() && !member.has_failed())
    }

    /// Those that a band has yet to be moved for.
    pub fn members_of(&self, band: usize) -> impl Iterator<Item = &Member> {
        let elements = self.bands.elements(band);
        let is_left = move |it: &&Member| it.share.may_have(&elements) && !it.has_failed();
        self.members.iter().filter(is_left)
    }

    pub fn has_failed(&self) -> bool {
        self.members.iter().all(Member::has_failed)
    }

    /// Where the file has a band, with any padding after it.
    pub fn bytes_of(&self, band: usize) -> Range<u64> {
        self.stored.padded_bytes_of(self.bands.elements(band))
    }

    pub fn band(&self, band: usize) -> Result<Band> {
        self.bands.band(self.stored.shape().as_array().expect("only an array has bands"), band)
    }

    /// The bytes that a straight member has of a band, whose own start at `start`.
    pub fn segment(&self, member: &Member, band: usize, start: *const u8) -> Option<Segment> {
        let segment = member.share.segment(&self.stored, &self.bands.elements(band))?;
        let host = Address::of_host(start).offset(segment.host.0 as usize);
        Some(Segment { host, ..segment })
    }

    /// Counts a band that has been read or written, with these [bytes](Self::bytes_of).
    pub fn finish_band(&self, band: usize, bytes: &[u8]) {
        self.count_band(band, self.checksum(bytes));
    }

    pub fn checksum(&self, bytes: &[u8]) -> Option<Checksum> {
        self.stored.has_checksum().then(|| Checksum::of(bytes))
    }

    /// The second half of [`finish_band`](Self::finish_band), for when the bytes are no longer at hand.
    pub fn count_band(&self, band: usize, checksum: Option<Checksum>) {
        let mut state = self.state.lock();
        state.bands_done += 1;
        checksum.into_iter().for_each(|checksum| state.checksums[band] = checksum);
        drop(state);
        let Range { start, end } = self.stored.bytes_of(self.bands.elements(band));
        self.ending.advance(end - start);
    }

    pub fn set_dynamic_sizes(&self, sizes: Vec<i32>) {
        self.state.lock().dynamic_sizes = sizes;
    }

    pub fn fail(&self, error: &Error) {
        self.members.iter().for_each(|member| self.fail_member(member, error.clone()));
    }

    /// A load goes on with its other leaves. A save is of no use any more.
    pub fn fail_member(&self, member: &Member, error: Error) {
        let error = match error {
            // It would name the element by its place in a band.
            Error::Literal(LiteralError::Leaf {
                cause: LeafError::ElementOutOfRange { .. },
                ..
            }) => self.stored.error(CheckpointProblem::Value).into(),
            error => member.name.blame(error),
        };
        match self.reader {
            Some(_) => self.ending.verdict.fail(&error),
            None => self.ending.verdict.stop(&error),
        }
        member.fail(&error);
    }

    fn conclude(&self) -> Result<()> {
        let State { bands_done, checksums, dynamic_sizes } =
            std::mem::take(&mut *self.state.lock());
        let is_cancelled = self.ending.verdict.cancel.is_cancelled();
        if bands_done < self.bands.len() || !self.is_ready {
            return Err(if is_cancelled { Error::Cancelled } else { Error::Abandoned });
        }
        if self.reader.is_some() {
            return Ok(self.stored.check_read(&checksums)?);
        }
        self.ending.summarize(
            self.position,
            Summary { checksum: Checksum::join(&checksums), dynamic_sizes },
        );
        Ok(())
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        if !self.has_failed() {
            self.conclude().unwrap_or_else(|error| self.fail(&error));
        }
        self.members.iter_mut().for_each(Member::finish);
    }
}
