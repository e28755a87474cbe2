//! Path MTU discovery for a UDP path. As in RFC 8899, it relies on acknowledged probes and not on
//! ICMP.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::clock::Clock;
use super::timing::{MTU_RAISE, MTU_VERIFY};
use crate::model::WIREGUARD_OVERHEAD;

/// This size fits a 1280-byte link in either IP family. It applies until a probe is answered.
pub(super) const ASSUMED_MTU: u16 = 1200;
/// Link MTUs that are common, or lie just under common ones.
const LINK_MTUS: [u16; 11] = [
    1500, 1492, 1460, 1420, 1400, 1360, 1280, 1200, 1080, 900, 576,
];
/// The bytes that an IPv6 header, a UDP header and WireGuard add to a packet.
const WORST_OVERHEAD: u16 = 48 + WIREGUARD_OVERHEAD;
/// A size counts as too large once this many probes of it have gone unanswered.
const SEARCH_ROUNDS: u32 = 3;

#[derive(Clone, Debug)]
pub(super) struct Mtu {
    pub(super) current: u16,
    stage: Stage,
    last_search: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Unknown,
    Verifying {
        size: u16,
        since: Instant,
    },
    Searching {
        best: u16,
        /// When the last round was sent. A pause in the traffic also pauses the search.
        since: Instant,
        rounds: u32,
    },
    Complete {
        since: Instant,
    },
}

impl Default for Mtu {
    fn default() -> Self {
        Self {
            current: ASSUMED_MTU,
            stage: Stage::Unknown,
            last_search: None,
        }
    }
}

impl Mtu {
    /// Returns the sizes to probe now on a busy path. `large` says that large packets are being
    /// sent.
    pub(super) fn poll(
        &mut self,
        to: SocketAddr,
        probe_timeout: Duration,
        large: bool,
        pod_mtu: u16,
        clock: &Clock,
    ) -> Vec<u16> {
        let overhead = if to.is_ipv4() {
            WORST_OVERHEAD - 20
        } else {
            WORST_OVERHEAD
        };
        let jumbo = Some(pod_mtu + WORST_OVERHEAD).filter(|mtu| *mtu > LINK_MTUS[0]);
        let mut sizes = jumbo
            .into_iter()
            .chain(LINK_MTUS)
            .map(|mtu| mtu - overhead)
            .peekable();
        let largest = sizes.peek().copied().unwrap_or(ASSUMED_MTU);
        let now = clock.now();
        match self.stage {
            Stage::Unknown => return self.verify(largest, now),
            Stage::Complete { since } if large && clock.reached(since + MTU_VERIFY) => {
                if self.current >= largest
                    || self.last_search.is_some_and(|at| now - at < MTU_RAISE)
                {
                    return self.verify(self.current, now);
                }
                self.stage = Stage::Searching {
                    best: 0,
                    since: now,
                    rounds: 0,
                };
            }
            Stage::Verifying { since, .. } if clock.reached(since + probe_timeout) => {
                self.stage = Stage::Searching {
                    best: 0,
                    since: now,
                    rounds: 0,
                };
            }
            _ => {}
        }
        let Stage::Searching {
            best,
            since,
            rounds,
        } = &mut self.stage
        else {
            return Vec::new();
        };
        if *rounds < SEARCH_ROUNDS && *best < largest {
            if *rounds == 0 || clock.reached(*since + probe_timeout / 2) {
                *rounds += 1;
                *since = now;
                return sizes.filter(|size| size > best).collect();
            }
        } else if clock.reached(*since + probe_timeout) {
            // If no size was acknowledged, the path is down, which says nothing of its MTU.
            if *best > 0 {
                self.current = *best;
            }
            self.stage = Stage::Complete { since: now };
            self.last_search = Some(now);
        }
        Vec::new()
    }

    fn verify(&mut self, size: u16, now: Instant) -> Vec<u16> {
        self.stage = Stage::Verifying { size, since: now };
        vec![size]
    }

    pub(super) fn acknowledged(&mut self, acknowledged: u16, now: Instant) {
        match &mut self.stage {
            Stage::Verifying { size, .. } if *size == acknowledged => {
                self.stage = Stage::Complete { since: now };
            }
            Stage::Searching { best, .. } => *best = acknowledged.max(*best),
            _ => return,
        }
        self.current = self.current.max(acknowledged);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{parse, start_time};

    #[test]
    fn a_search_that_was_paused_waits_for_its_last_probes() {
        let start = start_time();
        let mut mtu = Mtu::default();
        let poll = |mtu: &mut Mtu, seconds| {
            let clock = Clock::new(start + Duration::from_secs(seconds));
            mtu.poll(
                parse("192.0.2.1:1"),
                Duration::from_secs(1),
                true,
                1420,
                &clock,
            )
        };
        poll(&mut mtu, 0);
        poll(&mut mtu, 1);
        let sizes = poll(&mut mtu, 60);
        while !poll(&mut mtu, 60).is_empty() {}
        mtu.acknowledged(sizes[1], start + Duration::from_secs(60));
        assert_eq!(mtu.current, sizes[1]);
    }
}
