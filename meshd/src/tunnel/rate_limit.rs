//! Limits the rate of handshakes, because each one costs a key exchange.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::x25519::PublicKey;

use meshd_core::model::Via;

use super::origin::Origin;

/// Above this many handshakes a second on UDP, senders must prove their address with a cookie.
const COOKIE_THRESHOLD: u64 = 200;
/// One address, stream or relayed peer may send this many handshakes a second. It is generous
/// because many nodes can share one NAT.
const BUDGET: u32 = 64;
const BUCKETS: usize = 512;

pub(super) struct HandshakeLimiter {
    cookies: RateLimiter,
    unlimited: Arc<RateLimiter>,
    spent: [AtomicU32; BUCKETS],
    hasher: RandomState,
}

impl HandshakeLimiter {
    pub(super) fn new(public: &PublicKey) -> Self {
        Self {
            cookies: RateLimiter::new(public, COOKIE_THRESHOLD),
            unlimited: Arc::new(RateLimiter::new(public, u64::MAX)),
            spent: [const { AtomicU32::new(0) }; BUCKETS],
            hasher: RandomState::new(),
        }
    }

    /// Returns the limiter for sessions. It limits nothing, because their handshakes have passed
    /// this one already.
    pub(super) fn unlimited(&self) -> Arc<RateLimiter> {
        self.unlimited.clone()
    }

    /// Returns the limiter that checks a handshake's MACs, and the address to bind a cookie to.
    /// Only UDP needs cookies: a stream or a relay has already proved the sender's address.
    pub(super) fn verifier(&self, via: Via) -> (&RateLimiter, Option<IpAddr>) {
        match via {
            Via::Udp(source) => (&self.cookies, Some(source.ip())),
            _ => (&self.unlimited, None),
        }
    }

    /// Counts a handshake against its origin, and returns whether it is within the budget.
    pub(super) fn allow(&self, origin: Origin) -> bool {
        let hash = match (origin.via, origin.sender) {
            (Via::Udp(source), _) => self.hasher.hash_one(source.ip()),
            (_, Some(sender)) => self.hasher.hash_one(sender),
            (stream, None) => self.hasher.hash_one(stream),
        };
        self.spent[hash as usize % BUCKETS].fetch_add(1, Relaxed) < BUDGET
    }

    /// Starts a new period, and must be called once a second.
    pub(super) fn reset(&self) {
        self.cookies.reset_count();
        self.spent.iter().for_each(|spent| spent.store(0, Relaxed));
    }
}
