//! Streams of ours that carry no work, and only follow the calls on a program's stream.
//!
//! A program's stream may be destroyed after any call, and its handle given to another, so each call adopts it anew.
//! Were our buffers ordered by those adoptions, a pool would see each call as another stream, and ask the driver about
//! each one that the GPU has yet to reach. A follower puts them all on one timeline. Each stream has its own, so
//! that one which stalls delays no other.

use std::sync::Mutex;

use bufferry::{Device, Priority, RawStream, Result, Stream};

use crate::sync::lock;

/// PyTorch's pool has 32 streams of each priority. A follower that is let go of only has to be made again.
const MOST: usize = 64;

/// Those of one GPU, each with the handle that it follows. The one used last comes last.
#[derive(Default)]
pub(super) struct Followers(Mutex<Vec<(RawStream, Stream)>>);

impl Followers {
    pub fn of(&self, device: &Device, program: RawStream) -> Result<Stream> {
        let mut all = lock(&self.0);
        let known = all.iter().position(|(followed, _)| *followed == program);
        let follower = match known.map(|position| all.remove(position).1) {
            Some(follower) if !follower.has_failed() => follower,
            _ => device.create_stream(Priority::Default)?,
        };
        if all.len() == MOST {
            all.remove(0);
        }
        all.push((program, follower.clone()));
        Ok(follower)
    }
}
