//! Keeps this node's MeshNode up to date, and notices a second machine that writes it too.

use std::mem;
use std::time::{Duration, Instant};

use super::throttle::Throttle;
use crate::model::Member;

/// How long a write may take to come back through the watch.
const ECHO_TIME: Duration = Duration::from_secs(5);
/// How long peers need to act on what this node's own watch has just brought.
const SPREAD_TIME: Duration = Duration::from_millis(30);
/// A daemon that restarts leaves its home relays published this long, while it finds them again.
const SETTLING_TIME: Duration = Duration::from_secs(5);
/// Having to put the same content back this many times in a row shows that there is a second
/// writer.
const CLONE_EVIDENCE: u32 = 3;
/// The time between writes from then on.
const CLONE_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct MemberWriter {
    pub(super) throttle: Throttle,
    settled: Instant,
    last: Option<Written>,
    /// A write with a new key has got no answer, and may have been stored.
    is_key_in_doubt: bool,
    restart_paths_at: Option<Instant>,
}

struct Written {
    member: Member,
    at: Instant,
    /// How often in a row this content had to be written again.
    repeats: u32,
    /// How many of those times the watch had brought something else, and was not just silent.
    overwrites: u32,
    is_seen_since: bool,
    has_new_key: bool,
    awaits_echo: bool,
}

impl MemberWriter {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            throttle: Throttle::default(),
            settled: now + SETTLING_TIME,
            last: None,
            is_key_in_doubt: false,
            restart_paths_at: None,
        }
    }

    pub(super) fn poll(
        &mut self,
        now: Instant,
        wanted: Option<Member>,
        published: Option<&Member>,
    ) -> Option<Member> {
        self.look_for_echo(now, published);
        let both = wanted.as_ref().zip(published);
        if both.is_some_and(|(wanted, published)| wanted.public_key == published.public_key)
            && mem::take(&mut self.is_key_in_doubt)
        {
            self.restart_paths_at = Some(now + SPREAD_TIME);
        }
        let wanted = wanted.map(|wanted| self.with_earlier_relays(now, wanted, published));
        let wanted = wanted.filter(|wanted| Some(wanted) != published);
        let is_waiting = self.last.as_ref().is_some_and(|last| {
            last.awaits_echo || (last.repeats >= CLONE_EVIDENCE && now < last.at + CLONE_PAUSE)
        });
        if !self.throttle.start(now, wanted.is_some() && !is_waiting) {
            return None;
        }
        let member = wanted?;
        let repeated = self.last.take();
        let repeated = repeated.filter(|last| last.member == member && now < last.forgotten_at());
        self.last = Some(Written {
            member: member.clone(),
            at: now,
            repeats: repeated.as_ref().map_or(0, |last| last.repeats + 1),
            overwrites: repeated.map_or(0, |last| last.overwrites + u32::from(last.is_seen_since)),
            is_seen_since: false,
            has_new_key: published.is_none_or(|old| old.public_key != member.public_key),
            awaits_echo: true,
        });
        Some(member)
    }

    pub(super) fn finish(&mut self, now: Instant, result: &Result<bool, String>) {
        self.throttle.finish(now, result);
        let failed = self.last.take_if(|_| result.is_err());
        self.is_key_in_doubt = failed.is_some_and(|last| last.has_new_key);
    }

    pub(super) fn note_seen(&mut self) {
        if let Some(last) = &mut self.last {
            last.is_seen_since = true;
        }
    }

    fn with_earlier_relays(
        &self,
        now: Instant,
        mut wanted: Member,
        old: Option<&Member>,
    ) -> Member {
        if let Some(old) = old.filter(|_| now < self.settled)
            && old.home_relays.len() >= wanted.home_relays.len()
        {
            wanted.public_endpoint = wanted.public_endpoint.or(old.public_endpoint);
            wanted.mapped_endpoint = wanted.mapped_endpoint.or(old.mapped_endpoint);
            wanted.home_relays.clone_from(&old.home_relays);
        }
        wanted
    }

    fn look_for_echo(&mut self, now: Instant, published: Option<&Member>) {
        if let Some(last) = self.last.as_mut().filter(|last| last.awaits_echo)
            && (published == Some(&last.member)
                || (now >= last.at + ECHO_TIME && !self.throttle.is_busy()))
        {
            last.awaits_echo = false;
            if last.has_new_key {
                self.restart_paths_at = Some(now + SPREAD_TIME);
            }
        }
    }

    /// Says, once, that peers have had the time to learn this node's new key.
    pub(super) fn has_key_spread(&mut self, now: Instant) -> bool {
        self.restart_paths_at.take_if(|at| *at <= now).is_some()
    }

    pub(super) fn has_second_writer(&self, now: Instant) -> bool {
        let last = self.last.as_ref();
        last.is_some_and(|last| last.overwrites >= CLONE_EVIDENCE && now < last.forgotten_at())
    }

    pub(super) fn timeouts(&self) -> impl Iterator<Item = Instant> {
        let last = self.last.iter().flat_map(|last| {
            let echo = last.awaits_echo.then_some(last.at + ECHO_TIME);
            echo.into_iter().chain([last.at + CLONE_PAUSE])
        });
        last.chain([self.settled])
            .chain(self.restart_paths_at)
            .chain(self.throttle.poll_timeout())
    }
}

impl Written {
    fn forgotten_at(&self) -> Instant {
        self.at + CLONE_PAUSE * 2
    }
}
