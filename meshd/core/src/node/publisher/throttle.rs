//! Keeps one kind of write to a bounded rate, whatever goes wrong.

use std::time::{Duration, Instant};

const SPACING: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Throttle {
    is_busy: bool,
    not_before: Option<Instant>,
    failure: Option<String>,
}

impl Throttle {
    /// Says whether a write may start now. `is_wanted` says whether there is anything to write.
    pub(super) fn start(&mut self, now: Instant, is_wanted: bool) -> bool {
        self.not_before.take_if(|at| *at <= now);
        if !is_wanted && !self.is_busy {
            self.failure = None;
        }
        let starts = is_wanted && !self.is_busy && self.not_before.is_none();
        self.is_busy |= starts;
        starts
    }

    pub(super) fn finish(&mut self, now: Instant, result: &Result<bool, String>) {
        self.is_busy = false;
        self.not_before = match result {
            Ok(true) => Some(now + SPACING),
            Ok(false) => None,
            Err(_) => Some(now + RETRY),
        };
        self.failure = result.clone().err();
    }

    pub(super) fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.not_before
    }

    pub(super) fn failure(&self) -> Option<&String> {
        self.failure.as_ref()
    }
}
