//! The failures that a test has asked for.

use super::{function_index, settings, violation};
use crate::code;

#[derive(Default)]
pub(crate) struct Faults {
    planned: Vec<Plan>,
    /// Copy calls and launches to go until one fails late, or zero.
    late_countdown: u64,
    pub lost: bool,
}

struct Plan {
    /// `None` for any.
    function: Option<usize>,
    countdown: u64,
    code: u32,
}

impl Faults {
    pub fn from_environment() -> Self {
        let Ok(text) = std::env::var(settings::FAIL) else { return Self::default() };
        let parse = || {
            let [function, nth, code] = text.split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((function_index(function), nth.parse().ok()?, code.parse().ok()?))
        };
        let (function, nth, code) = parse()
            .unwrap_or_else(|| violation(&format!("{} is not FUNCTION:NTH:CODE", settings::FAIL)));
        let mut faults = Self::default();
        faults.plan(Some(function), nth, code);
        faults
    }

    pub fn plan(&mut self, function: Option<usize>, nth: u64, code: u32) {
        self.planned.push(Plan { function, countdown: nth.max(1), code });
    }

    pub fn plan_late(&mut self, nth: u64) {
        self.late_countdown = nth.max(1);
    }

    pub fn clear(&mut self) {
        self.planned.clear();
        self.late_countdown = 0;
    }

    /// Counts a call, and gives the code that is due on it.
    pub fn due(&mut self, function: usize) -> Option<u32> {
        let mut due = None;
        self.planned.retain_mut(|plan| {
            plan.countdown -= u64::from(plan.function.is_none_or(|wanted| wanted == function));
            due = due.or((plan.countdown == 0).then_some(plan.code));
            plan.countdown > 0
        });
        self.lost |= due == Some(code::ILLEGAL_ADDRESS);
        due
    }

    /// Counts a copy call or a launch, and says whether it is to fail late.
    pub fn due_late(&mut self) -> bool {
        let due = self.late_countdown == 1;
        self.late_countdown = self.late_countdown.saturating_sub(1);
        due
    }
}
