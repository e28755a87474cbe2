//! A site's routers, which translate as Linux's NAT does, and the faults of its uplink.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use fastrand::Rng;

/// Routers between two sites' outermost NATs.
const INTERNET_HOPS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Public,
    OneToOne,
    FullCone,
    Restricted,
    Unfiltered,
    Symmetric,
    Double,
    UdpBlocked,
}

impl Kind {
    pub(super) const ALL: [Self; 8] = [
        Self::Public,
        Self::OneToOne,
        Self::FullCone,
        Self::Restricted,
        Self::Unfiltered,
        Self::Symmetric,
        Self::Double,
        Self::UdpBlocked,
    ];

    pub(super) fn can_be_direct(self, other: Self) -> bool {
        let is_open = |kind| matches!(kind, Self::Public | Self::OneToOne | Self::FullCone);
        let pair = [self, other];
        !pair.contains(&Self::UdpBlocked)
            && (!pair.contains(&Self::Symmetric) || pair.into_iter().any(is_open))
    }
}

/// A conntrack entry. One without an inside address was made by an unsolicited packet to the router
/// itself.
struct Flow {
    inside: Option<SocketAddr>,
    port: u16,
    remote: SocketAddr,
    last: Instant,
}

struct Router {
    kind: Kind,
    flows: Vec<Flow>,
}

pub(super) struct Site {
    pub(super) kind: Kind,
    pub(super) public: IpAddr,
    /// The routers are in order from the LAN outwards.
    routers: Vec<Router>,
    pub(super) mapping_time: Duration,
    /// The one-way delay from this site to the middle of the internet.
    pub(super) delay: Duration,
    /// What leaves the site waits this long first.
    pub(super) queue: Duration,
    pub(super) udp_loss: f64,
    /// Every UDP packet that leaves arrives a second time, this much later.
    pub(super) duplicates_after: Option<Duration>,
    pub(super) udp_blocked: bool,
    /// Only the apiserver's port is open.
    pub(super) firewalled: bool,
    /// Its hosts' private addresses are reachable from other such sites, as in one cloud network.
    pub(super) is_in_vpc: bool,
    pub(super) mtu: u16,
}

impl Site {
    pub(super) fn new(kind: Kind, number: u8, delay: Duration) -> Self {
        let routers = match kind {
            Kind::Public | Kind::OneToOne => vec![],
            Kind::Double => vec![Kind::Unfiltered; 2],
            _ => vec![kind],
        };
        Self {
            kind,
            public: Ipv4Addr::new(198, 18, number, 2).into(),
            routers: routers
                .into_iter()
                .map(|kind| Router {
                    kind,
                    flows: Vec::new(),
                })
                .collect(),
            mapping_time: Duration::from_secs(30),
            delay,
            queue: Duration::ZERO,
            udp_loss: 0.0,
            duplicates_after: None,
            udp_blocked: kind == Kind::UdpBlocked,
            firewalled: false,
            is_in_vpc: false,
            mtu: 1500,
        }
    }

    pub(super) fn has_nat(&self) -> bool {
        !self.routers.is_empty()
    }

    pub(super) fn mappings(&self) -> usize {
        self.routers
            .iter()
            .map(|router| router.flows.len())
            .max()
            .unwrap_or_default()
    }

    pub(super) fn reboot_router(&mut self) {
        self.routers
            .iter_mut()
            .for_each(|router| router.flows.clear());
    }

    pub(super) fn drops(&self, size: u16, rng: &mut Rng) -> bool {
        self.udp_blocked || self.firewalled || size > self.mtu || rng.f64() < self.udp_loss
    }

    /// Returns the source address as the internet sees it, and the hop limit that is left at the
    /// far site.
    pub(super) fn leave(
        &mut self,
        mut source: SocketAddr,
        to: SocketAddr,
        mut hops: u8,
        now: Instant,
        rng: &mut Rng,
    ) -> Option<(SocketAddr, u8)> {
        for router in &mut self.routers {
            hops = hops.checked_sub(1).filter(|hops| *hops > 0)?;
            router
                .flows
                .retain(|flow| now - flow.last < self.mapping_time);
            let known = router
                .flows
                .iter()
                .position(|flow| flow.inside == Some(source) && flow.remote == to);
            let index = known.unwrap_or_else(|| {
                // A source keeps the port that it has last been given, if that is free.
                let earlier = router
                    .flows
                    .iter()
                    .rfind(|flow| flow.inside == Some(source));
                let earlier = earlier
                    .map(|flow| flow.port)
                    .filter(|_| router.kind == Kind::Restricted);
                let is_free = |port: &u16| {
                    let mut flows = router.flows.iter();
                    router.kind != Kind::Symmetric
                        && flows.all(|flow| flow.port != *port || flow.remote != to)
                };
                let kept = earlier.into_iter().chain([source.port()]).find(is_free);
                let port = kept.unwrap_or_else(|| rng.u16(1024..));
                router.flows.push(Flow {
                    inside: Some(source),
                    port,
                    remote: to,
                    last: now,
                });
                router.flows.len() - 1
            });
            router.flows[index].last = now;
            source = (self.public, router.flows[index].port).into();
        }
        Some((
            (self.public, source.port()).into(),
            hops.checked_sub(INTERNET_HOPS).filter(|hops| *hops > 0)?,
        ))
    }

    /// Returns the inside address that a packet for `port` reaches. Its IP is unspecified where
    /// there is no NAT.
    pub(super) fn enter(
        &mut self,
        port: u16,
        from: SocketAddr,
        mut hops: u8,
        now: Instant,
    ) -> Option<SocketAddr> {
        let mut to = SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), port);
        for router in self.routers.iter_mut().rev() {
            router
                .flows
                .retain(|flow| now - flow.last < self.mapping_time);
            let is_cone = router.kind == Kind::FullCone;
            let Some(flow) = router
                .flows
                .iter_mut()
                .find(|flow| flow.port == to.port() && (is_cone || flow.remote == from))
            else {
                if router.kind == Kind::Unfiltered {
                    router.flows.push(Flow {
                        inside: None,
                        port: to.port(),
                        remote: from,
                        last: now,
                    });
                }
                return None;
            };
            flow.last = now;
            to = flow.inside?;
            hops = hops.checked_sub(1).filter(|hops| *hops > 0)?;
        }
        Some(to)
    }
}
