//! Collects the writes that are due.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::claims::ClaimWriter;
use super::member::MemberWriter;
use super::metrics::{MetricsWriter, WrongAnnotation};
use super::throttle::Throttle;
use super::warnings::{Warning, WarningWriter};
use crate::model::{Block, Member, NodeName};
use crate::plan::MissingBlock;
use crate::problem::Problem;

/// A write that has failed waits a random time more. Its limit doubles with each failure in a row,
/// up to 32 s.
const FIRST_JITTER: Duration = Duration::from_secs(1);
const JITTER_DOUBLINGS: u32 = 5;

#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    Member(Member),
    /// Set the annotation that has the digest of all Nodes.
    Digest(String),
    Claim(Block),
    /// Clear the Node's `NetworkUnavailable` condition. Calico sets it as it stops, and it keeps
    /// pods off the node.
    NetworkAvailable,
    /// Set the Node's annotation that says where its metrics are.
    Metrics(SocketAddr),
    Warning(Warning),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteKind {
    Member,
    Digest,
    Claim,
    NetworkAvailable,
    Metrics,
    Warning,
}

impl Write {
    pub fn kind(&self) -> WriteKind {
        match self {
            Self::Member(_) => WriteKind::Member,
            Self::Digest(_) => WriteKind::Digest,
            Self::Claim(_) => WriteKind::Claim,
            Self::NetworkAvailable => WriteKind::NetworkAvailable,
            Self::Metrics(_) => WriteKind::Metrics,
            Self::Warning(_) => WriteKind::Warning,
        }
    }
}

/// What the cluster should say about this node, beside what it does say.
#[derive(Default)]
pub(in crate::node) struct Wanted<'a> {
    pub(in crate::node) member: Option<Member>,
    pub(in crate::node) published: Option<&'a Member>,
    /// This is `None` if there is no digest to write.
    pub(in crate::node) digest: Option<String>,
    pub(in crate::node) missing_blocks: &'a [MissingBlock],
    pub(in crate::node) is_wrongly_unavailable: bool,
    pub(in crate::node) metrics: Option<WrongAnnotation>,
    pub(in crate::node) problems: &'a [Warning],
}

pub(in crate::node) struct Publisher {
    member: MemberWriter,
    digest: Throttle,
    claims: ClaimWriter,
    condition: Throttle,
    metrics: MetricsWriter,
    warnings: WarningWriter,
    failures: u32,
    random: fastrand::Rng,
}

impl Publisher {
    pub(in crate::node) fn new(now: Instant, seed: u64) -> Self {
        Self {
            member: MemberWriter::new(now),
            digest: Throttle::default(),
            claims: ClaimWriter::new(seed),
            condition: Throttle::default(),
            metrics: MetricsWriter::default(),
            warnings: WarningWriter::default(),
            failures: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub(in crate::node) fn poll(&mut self, now: Instant, wanted: Wanted<'_>) -> Vec<Write> {
        let clears = self.condition.start(now, wanted.is_wrongly_unavailable);
        let has_digest = self.digest.start(now, wanted.digest.is_some());
        let writes = [
            wanted.digest.filter(|_| has_digest).map(Write::Digest),
            self.member
                .poll(now, wanted.member, wanted.published)
                .map(Write::Member),
            self.claims
                .poll(now, wanted.missing_blocks)
                .map(Write::Claim),
            clears.then_some(Write::NetworkAvailable),
            self.metrics.poll(now, wanted.metrics).map(Write::Metrics),
            self.warnings.poll(now, wanted.problems).map(Write::Warning),
        ];
        writes.into_iter().flatten().collect()
    }

    pub(in crate::node) fn finish(
        &mut self,
        mut now: Instant,
        kind: WriteKind,
        result: &Result<bool, String>,
    ) {
        if result.is_err() {
            now += (FIRST_JITTER * (1 << self.failures)).mul_f32(self.random.f32());
            self.failures = JITTER_DOUBLINGS.min(self.failures + 1);
        } else {
            self.failures = 0;
        }
        match kind {
            WriteKind::Member => self.member.finish(now, result),
            WriteKind::Digest => self.digest.finish(now, result),
            WriteKind::Claim => self.claims.finish(now, result),
            WriteKind::NetworkAvailable => self.condition.finish(now, result),
            WriteKind::Metrics => self.metrics.finish(now, result),
            WriteKind::Warning => self.warnings.finish(now, result),
        }
    }

    /// The watch has brought this node's MeshNode.
    pub(in crate::node) fn note_member_seen(&mut self) {
        self.member.note_seen();
    }

    pub(in crate::node) fn has_key_spread(&mut self, now: Instant) -> bool {
        self.member.has_key_spread(now)
    }

    /// Returns the first time after `now` at which something may become due.
    pub(in crate::node) fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let others = [
            &self.digest,
            &self.condition,
            &self.metrics.throttle,
            &self.warnings.throttle,
        ]
        .map(Throttle::poll_timeout);
        let all = self.member.timeouts().chain(self.claims.timeouts());
        all.chain(others.into_iter().flatten())
            .filter(|at| *at > now)
            .min()
    }

    pub(in crate::node) fn problems(
        &self,
        now: Instant,
        node: &NodeName,
    ) -> impl Iterator<Item = Problem> {
        let throttles = [
            &self.member.throttle,
            &self.digest,
            &self.claims.throttle,
            &self.condition,
            &self.metrics.throttle,
            &self.warnings.throttle,
        ];
        let failure = throttles.into_iter().find_map(Throttle::failure);
        let cloned = self
            .member
            .has_second_writer(now)
            .then(|| Problem::NodeCloned(node.clone()));
        failure
            .cloned()
            .map(Problem::ApiWriteFailed)
            .into_iter()
            .chain(cloned)
    }
}
