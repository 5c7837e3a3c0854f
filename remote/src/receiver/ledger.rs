//! How far each chunk and each group of a pull has come.

use std::ops::Range;

use bufferry::{Error, ExternalGroup, Result, WriteHold};

use crate::plan::Plan;

pub struct Ledger<'a> {
    pub plan: &'a Plan,
    /// The chunks that the sender has announced or failed. None may be twice.
    claimed: Vec<bool>,
    /// `None` for one that has landed or failed.
    groups: Vec<Option<OpenGroup>>,
    pub open_groups: usize,
    first_failure: Option<Error>,
}

struct OpenGroup {
    /// One for each view that has leaves of it.
    parts: Vec<ExternalGroup>,
    missing_chunks: usize,
    is_touched: bool,
}

impl OpenGroup {
    fn fail(self, error: &Error) {
        self.parts.into_iter().for_each(|part| part.fail(error.clone()));
    }
}

impl<'a> Ledger<'a> {
    pub fn new(plan: &'a Plan, groups: Vec<Vec<ExternalGroup>>) -> Self {
        let groups = Vec::from_iter(groups.into_iter().zip(&plan.groups).map(|(parts, group)| {
            Some(OpenGroup { parts, missing_chunks: group.chunks.len(), is_touched: false })
        }));
        let claimed = vec![false; plan.chunks.len()];
        Self { plan, claimed, open_groups: groups.len(), groups, first_failure: None }
    }

    /// Says whether these are new chunks of open groups.
    pub fn claim(&mut self, chunks: &Range<usize>) -> bool {
        let is_new = |claimed: &mut bool| !std::mem::replace(claimed, true);
        let claimed = self.claimed.get_mut(chunks.clone()).filter(|claimed| !claimed.is_empty());
        claimed.is_some_and(|claimed| claimed.iter_mut().all(is_new))
            && self.groups_of(chunks).iter().all(Option::is_some)
    }

    fn groups_of(&mut self, chunks: &Range<usize>) -> &mut [Option<OpenGroup>] {
        let all = &self.plan.chunks;
        &mut self.groups[all[chunks.start].group..=all[chunks.end - 1].group]
    }

    /// Notes that these chunks are about to be written.
    pub fn touch(&mut self, chunks: &Range<usize>) -> Vec<WriteHold> {
        let mut holds = Vec::new();
        for group in self.groups_of(chunks).iter_mut().flatten() {
            group.is_touched = true;
            holds.extend(group.parts.iter().map(ExternalGroup::hold));
        }
        holds
    }

    /// # Safety
    /// The destination has become writable, and these claimed chunks have since been written.
    pub unsafe fn land(&mut self, chunks: Range<usize>) {
        for chunk in &self.plan.chunks[chunks] {
            let landed = self.groups[chunk.group].take_if(|group| {
                group.missing_chunks -= 1;
                group.missing_chunks == 0
            });
            if let Some(group) = landed {
                self.open_groups -= 1;
                // SAFETY: the caller's promise, for each of its chunks, since none is claimed twice.
                group.parts.into_iter().for_each(|part| unsafe { part.finish() });
            }
        }
    }

    pub fn fail(&mut self, chunks: Range<usize>, error: Error) {
        let failed = self.groups_of(&chunks).iter_mut().filter_map(Option::take);
        self.open_groups -= failed.map(|group| group.fail(&error)).count();
        self.first_failure.get_or_insert(error);
    }

    /// Ends the groups that are left, and gives the pull's outcome.
    pub fn close(self, stopped: Result<()>) -> Result<()> {
        if let Err(error) = &stopped {
            for group in self.groups.into_iter().flatten() {
                match error {
                    Error::Cancelled if !group.is_touched => {
                        // SAFETY: no piece of it was ever read.
                        group.parts.into_iter().for_each(|part| unsafe { part.withdraw() });
                    }
                    _ => group.fail(error),
                }
            }
        }
        self.first_failure.map_or(stopped, Err)
    }
}
