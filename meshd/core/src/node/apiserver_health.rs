//! How the conversation with the apiserver is going.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::objects::{Kind, WatchEvent};
use crate::problem::{ApiserverCure, Problem};

/// The connection is pinged more often than this, so a longer silence is an outage.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct ApiserverHealth {
    last_answer: Option<Instant>,
    last_failure: Option<(Instant, String)>,
    /// How often each list that has not ended has been started.
    list_tries: BTreeMap<Kind, u32>,
}

/// Says whether a failure is a certificate that is not valid at the time that this node has.
pub fn is_clock_error(failure: &str) -> bool {
    failure.contains("certificate not valid yet") || failure.contains("certificate expired")
}

impl ApiserverHealth {
    pub(super) fn answered(&mut self, at: Instant) {
        self.last_answer = self.last_answer.max(Some(at));
    }

    pub(super) fn handle_watch(&mut self, now: Instant, kind: Kind, event: &WatchEvent) {
        match event {
            WatchEvent::ListStarted => {
                *self.list_tries.entry(kind).or_default() += 1;
                return;
            }
            WatchEvent::ListEnded => self.forget_list(kind),
            WatchEvent::Applied(_) | WatchEvent::Deleted(_) => {}
        }
        self.answered(now);
    }

    pub(super) fn forget_list(&mut self, kind: Kind) {
        self.list_tries.remove(&kind);
    }

    pub(super) fn failed(&mut self, now: Instant, failure: String) {
        self.last_failure = Some((now, failure));
    }

    /// Says whether the last thing that was heard is a failure.
    pub(super) fn is_failing(&self) -> bool {
        self.last_failure
            .as_ref()
            .is_some_and(|(at, _)| self.last_answer < Some(*at))
    }

    pub(super) fn has_answered(&self) -> bool {
        self.last_answer.is_some()
    }

    pub(super) fn silence(&self, now: Instant) -> Option<Duration> {
        self.last_answer.map(|at| now - at)
    }

    /// `is_synced` says whether the snapshot has been listed, and `is_listing` whether pods are
    /// needed and have not been.
    pub(super) fn problem(
        &self,
        now: Instant,
        is_synced: bool,
        is_listing: bool,
    ) -> Option<Problem> {
        let is_list_failing = self.list_tries.values().any(|tries| *tries > 1);
        let has_all = is_synced && !is_listing && !is_list_failing;
        let answers = self
            .silence(now)
            .is_some_and(|silence| silence < SILENCE_LIMIT);
        // One kind of object may be forbidden while the apiserver answers for all the others.
        let failure = self.last_failure.as_ref().and_then(|(at, failure)| {
            (self.is_failing() || (!has_all && now - *at < SILENCE_LIMIT)).then(|| failure.clone())
        });
        if failure.is_none() && is_synced && answers {
            return None;
        }
        let cure = if failure.as_deref().is_some_and(is_clock_error) {
            ApiserverCure::SetClock
        } else if failure
            .as_ref()
            .is_some_and(|text| text.contains("Unauthorized"))
        {
            ApiserverCure::RenewToken
        } else if answers && !has_all {
            ApiserverCure::ApplyManifest
        } else {
            ApiserverCure::SetAddress
        };
        Some(Problem::ApiserverUnreachable { failure, cure })
    }
}
