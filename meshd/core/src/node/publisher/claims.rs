//! Claims a block for a node that has none. The apiserver's unique names are the lock.

use std::time::{Duration, Instant};

use super::throttle::Throttle;
use crate::model::Block;
use crate::plan::MissingBlock;

/// This outlasts a watch that has died silently, as one does when the node's address changes.
const ECHO_TIME: Duration = Duration::from_secs(90);
/// The pause after every candidate has turned out to be taken.
const EXHAUSTED_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct ClaimWriter {
    pub(super) throttle: Throttle,
    rng: fastrand::Rng,
    missing_since: Option<Instant>,
    /// The candidates that other nodes have won, and that the plan may not know of yet.
    lost: Vec<Block>,
    attempt: Option<Block>,
    /// Until the plan has seen a claim it asks for another, so no other block is tried meanwhile.
    unseen: Option<UnseenClaim>,
    not_before: Option<Instant>,
}

/// A claim that the apiserver may have stored. One that got no answer may have been stored too.
#[derive(Clone, Copy)]
struct UnseenClaim {
    block: Block,
    /// A retry has found the block taken, and only the watch can say by which node.
    has_conflicted: bool,
}

impl ClaimWriter {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            throttle: Throttle::default(),
            rng: fastrand::Rng::with_seed(seed),
            missing_since: None,
            lost: Vec::new(),
            attempt: None,
            unseen: None,
            not_before: None,
        }
    }

    pub(super) fn poll(&mut self, now: Instant, missing: &[MissingBlock]) -> Option<Block> {
        let is_offered = |block| missing.iter().any(|one| one.candidates.contains(&block));
        let seen = self.unseen.take_if(|claim| !is_offered(claim.block));
        if seen.is_some() {
            self.not_before = None;
        }
        let candidate = match self.unseen {
            Some(claim) => self
                .not_before
                .is_none_or(|at| at <= now)
                .then_some(claim.block),
            None => self.choose(now, missing.first()),
        };
        if !self.throttle.start(now, candidate.is_some()) {
            return None;
        }
        self.attempt = candidate;
        candidate
    }

    fn choose(&mut self, now: Instant, missing: Option<&MissingBlock>) -> Option<Block> {
        let Some(MissingBlock { candidates, grace }) = missing else {
            self.missing_since = None;
            self.lost.clear();
            return None;
        };
        let grace_ends = *self.missing_since.get_or_insert(now) + *grace;
        if self.lost.is_empty() && now < grace_ends {
            self.not_before = Some(grace_ends);
            return None;
        }
        let mut untried = candidates
            .iter()
            .copied()
            .filter(|block| !self.lost.contains(block));
        // After losing the first, nodes that started together spread out.
        let candidate = if self.lost.is_empty() {
            untried.next()
        } else {
            self.rng.choice(untried.collect::<Vec<_>>())
        };
        if candidate.is_none() && !candidates.is_empty() {
            match self.not_before {
                Some(at) if at <= now => self.lost.clear(),
                Some(_) => {}
                None => self.not_before = Some(now + EXHAUSTED_PAUSE),
            }
        }
        candidate
    }

    pub(super) fn finish(&mut self, now: Instant, result: &Result<bool, String>) {
        self.throttle.finish(now, result);
        self.not_before = None;
        let earlier = self.unseen.take();
        let Some(block) = self.attempt else { return };
        let unseen = |has_conflicted| UnseenClaim {
            block,
            has_conflicted,
        };
        match result {
            Ok(true) => {
                self.unseen = Some(unseen(false));
                self.not_before = Some(now + ECHO_TIME);
                self.lost.clear();
            }
            Ok(false) if earlier.is_some_and(|claim| !claim.has_conflicted) => {
                self.unseen = Some(unseen(true));
                self.not_before = Some(now + ECHO_TIME);
            }
            // An object that the plan has not seen by a second conflict is not a valid claim.
            Ok(false) => self.lost.push(block),
            Err(_) => self.unseen = Some(unseen(false)),
        }
    }

    pub(super) fn timeouts(&self) -> impl Iterator<Item = Instant> {
        self.not_before
            .into_iter()
            .chain(self.throttle.poll_timeout())
    }
}
