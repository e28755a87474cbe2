//! Carries datagrams between hosts, by UDP through their sites' NATs or on streams.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::nat::{Kind, Site};
use super::packet::Datagram;
use crate::model::{DEFAULT_PORT, Via};

/// The IPv4 and UDP headers.
const UDP_OVERHEAD: u16 = 28;
/// The length prefix, TCP's headers, and an acknowledgement for every second segment.
const STREAM_OVERHEAD: u16 = 2 + 52 + 26;
/// A punched socket has this port, plus its number.
const FIRST_SOCKET_PORT: u16 = 2000;
const DEFAULT_HOP_LIMIT: u8 = 64;
const LAN_DELAY: Duration = Duration::from_micros(200);

pub(super) struct Host {
    pub(super) site: usize,
    pub(super) address: SocketAddr,
    pub(super) accepts_streams: bool,
    /// Its Node names the public address of its site, and it could become a relay.
    pub(super) is_relay_candidate: bool,
    /// A host that is not running drops everything and says nothing.
    pub(super) running: bool,
    /// The bytes sent and received, with IP headers.
    pub(super) bytes: u64,
    streams: BTreeMap<Via, StreamEnd>,
}

#[derive(Clone, Copy)]
struct StreamEnd {
    far_host: usize,
    far_via: Via,
    /// The stream carries nothing once this is no longer the public address of its site.
    public: IpAddr,
}

pub(super) enum Arrival {
    Datagram(Via, Datagram),
    StreamClosed(Via),
}

enum InFlight {
    /// A UDP packet on its way to the outermost router of `site`.
    ToSite {
        site: usize,
        packet: UdpPacket,
    },
    ToHost {
        host: usize,
        arrival: Arrival,
    },
}

#[derive(Clone)]
struct UdpPacket {
    from: SocketAddr,
    to: SocketAddr,
    hop_limit: u8,
    /// An empty packet has none.
    datagram: Option<Datagram>,
}

impl UdpPacket {
    fn size(&self) -> u16 {
        UDP_OVERHEAD + self.datagram.as_ref().map_or(0, Datagram::size)
    }
}

pub(super) struct Network {
    pub(super) sites: Vec<Site>,
    pub(super) hosts: Vec<Host>,
    /// The serial number keeps the order of things that arrive at the same time.
    in_flight: BTreeMap<(Instant, u32), InFlight>,
    serial: u32,
    rng: Rng,
}

impl Network {
    pub(super) fn new(rng: Rng) -> Self {
        Self {
            sites: Vec::new(),
            hosts: Vec::new(),
            in_flight: BTreeMap::new(),
            serial: 0,
            rng,
        }
    }

    pub(super) fn add_site(&mut self, kind: Kind) -> usize {
        let delay = Duration::from_millis(self.rng.u64(1..40));
        self.sites
            .push(Site::new(kind, self.sites.len() as u8, delay));
        self.sites.len() - 1
    }

    /// All private sites use the same subnet, and so the same addresses.
    pub(super) fn add_host(&mut self, site: usize, accepts_streams: bool) -> usize {
        let neighbours = self.hosts.iter().filter(|host| host.site == site).count() as u8;
        let ip = match self.sites[site].kind {
            Kind::Public => self.sites[site].public,
            _ => Ipv4Addr::new(192, 168, 1, 10 + neighbours).into(),
        };
        self.hosts.push(Host {
            site,
            address: SocketAddr::new(ip, DEFAULT_PORT),
            accepts_streams,
            is_relay_candidate: false,
            running: true,
            bytes: 0,
            streams: BTreeMap::new(),
        });
        self.hosts.len() - 1
    }

    pub(super) fn site_of(&self, host: usize) -> &Site {
        &self.sites[self.hosts[host].site]
    }

    pub(super) fn round_trip(&self, a: usize, b: usize) -> Duration {
        (self.site_of(a).delay + self.site_of(b).delay) * 2
    }

    pub(super) fn next_arrival(&self) -> Option<Instant> {
        self.in_flight.first_key_value().map(|((at, _), _)| *at)
    }

    /// Moves on what is due at [`Self::next_arrival`], and returns it if it reaches a host.
    pub(super) fn advance(&mut self) -> Option<(usize, Arrival)> {
        let ((now, _), in_flight) = self.in_flight.pop_first()?;
        let (host, arrival) = match in_flight {
            InFlight::ToSite { site, packet } => self.enter_site(now, site, packet)?,
            InFlight::ToHost { host, arrival } => (host, arrival),
        };
        if let Arrival::Datagram(via, datagram) = &arrival {
            self.count(host, *via, datagram);
        }
        self.hosts[host].running.then_some((host, arrival))
    }

    pub(super) fn send(
        &mut self,
        now: Instant,
        host: usize,
        via: Via,
        datagram: Datagram,
        hop_limit: Option<u8>,
    ) {
        if via.udp_address().is_some() {
            self.send_udp(now, host, via, Some(datagram), hop_limit);
        } else {
            self.send_on_stream(now, host, via, datagram);
        }
    }

    pub(super) fn send_udp(
        &mut self,
        now: Instant,
        host: usize,
        via: Via,
        datagram: Option<Datagram>,
        hop_limit: Option<u8>,
    ) -> Option<()> {
        let mut packet = UdpPacket {
            from: self.hosts[host].address,
            to: via.udp_address()?,
            hop_limit: hop_limit.unwrap_or(DEFAULT_HOP_LIMIT),
            datagram,
        };
        if let Via::Punched { socket, .. } = via {
            packet.from.set_port(FIRST_SOCKET_PORT + socket);
        }
        self.hosts[host].bytes += u64::from(packet.size());
        let site = self.hosts[host].site;
        let is_near = |other: usize| {
            other == site || (self.sites[site].is_in_vpc && self.sites[other].is_in_vpc)
        };
        let is_receiver = |other: &Host| is_near(other.site) && other.address == packet.to;
        let Some(host) = self.hosts.iter().position(is_receiver) else {
            return self.leave_site(now, site, packet);
        };
        let arrival = Arrival::Datagram(Via::Udp(packet.from), packet.datagram?);
        self.schedule(now + LAN_DELAY, InFlight::ToHost { host, arrival });
        Some(())
    }

    fn leave_site(&mut self, now: Instant, site: usize, mut packet: UdpPacket) -> Option<()> {
        let near = &mut self.sites[site];
        if near.drops(packet.size(), &mut self.rng) {
            return None;
        }
        (packet.from, packet.hop_limit) =
            near.leave(packet.from, packet.to, packet.hop_limit, now, &mut self.rng)?;
        let far = self
            .sites
            .iter()
            .position(|far| far.public == packet.to.ip())
            .filter(|far| *far != site)?;
        // Jitter of a tenth reorders packets that are sent close together.
        let jitter = 0.9 + self.rng.f64() / 10.0;
        let delay = (self.sites[site].delay + self.sites[far].delay).mul_f64(jitter);
        let arrives = now + delay + self.sites[site].queue;
        if let Some(lag) = self.sites[site].duplicates_after {
            let packet = packet.clone();
            self.schedule(arrives + lag, InFlight::ToSite { site: far, packet });
        }
        self.schedule(arrives, InFlight::ToSite { site: far, packet });
        Some(())
    }

    fn enter_site(
        &mut self,
        now: Instant,
        site: usize,
        packet: UdpPacket,
    ) -> Option<(usize, Arrival)> {
        let far = &mut self.sites[site];
        if far.drops(packet.size(), &mut self.rng) {
            return None;
        }
        let inside = far.enter(packet.to.port(), packet.from, packet.hop_limit, now)?;
        let is_receiver = |host: &Host| {
            host.site == site && (host.address.ip() == inside.ip() || inside.ip().is_unspecified())
        };
        let host = self.hosts.iter().position(is_receiver)?;
        let via = match inside.port() {
            DEFAULT_PORT => Via::Udp(packet.from),
            port => Via::Punched {
                socket: port.checked_sub(FIRST_SOCKET_PORT)?,
                to: packet.from,
            },
        };
        Some((host, Arrival::Datagram(via, packet.datagram?)))
    }

    fn send_on_stream(&mut self, now: Instant, host: usize, via: Via, datagram: Datagram) {
        let is_new = !self.hosts[host].streams.contains_key(&via);
        if is_new {
            self.dial(host, via);
        }
        let Some(end) = self.intact_stream(host, via) else {
            return;
        };
        self.count(host, via, &datagram);
        // On a new stream, TCP's handshake comes first.
        let trips = if is_new { 3 } else { 1 };
        let delay = self.round_trip(host, end.far_host) / 2 * trips + self.site_of(host).queue;
        let arrival = Arrival::Datagram(end.far_via, datagram);
        self.schedule(
            now + delay,
            InFlight::ToHost {
                host: end.far_host,
                arrival,
            },
        );
    }

    fn dial(&mut self, host: usize, via: Via) {
        let accepts = |server: &Host| {
            let site = &self.sites[server.site];
            let is_reachable = match via {
                Via::Tcp(to) => site.public == to.ip() && !site.firewalled && !site.has_nat(),
                _ => via == Via::Apiserver,
            };
            server.accepts_streams && server.running && is_reachable
        };
        let Some(server) = self
            .hosts
            .iter()
            .position(accepts)
            .filter(|server| *server != host)
        else {
            return;
        };
        self.serial += 1;
        let accepted = Via::Accepted {
            id: self.serial,
            through_apiserver: via == Via::Apiserver,
        };
        for (near_host, near_via, far_host, far_via) in
            [(host, via, server, accepted), (server, accepted, host, via)]
        {
            let public = self.site_of(near_host).public;
            let end = StreamEnd {
                far_host,
                far_via,
                public,
            };
            self.hosts[near_host].streams.insert(near_via, end);
        }
    }

    /// Returns this end of a stream if both ends are open and neither has changed its address.
    fn intact_stream(&self, host: usize, via: Via) -> Option<StreamEnd> {
        let end = |host: usize, via: Via| {
            let end = self.hosts[host].streams.get(&via)?;
            (end.public == self.site_of(host).public).then_some(*end)
        };
        end(host, via).filter(|near| end(near.far_host, near.far_via).is_some())
    }

    /// The other end learns of it only if the stream still carries packets.
    pub(super) fn close_stream(&mut self, now: Instant, host: usize, via: Via) {
        if let Some(end) = self.intact_stream(host, via) {
            self.hosts[end.far_host].streams.remove(&end.far_via);
            let arrives = now + self.round_trip(host, end.far_host) / 2;
            let arrival = Arrival::StreamClosed(end.far_via);
            self.schedule(
                arrives,
                InFlight::ToHost {
                    host: end.far_host,
                    arrival,
                },
            );
        }
        self.hosts[host].streams.remove(&via);
    }

    pub(super) fn close_streams(&mut self, now: Instant, host: usize) {
        for via in Vec::from_iter(self.hosts[host].streams.keys().copied()) {
            self.close_stream(now, host, via);
        }
    }

    fn count(&mut self, host: usize, via: Via, datagram: &Datagram) {
        let overhead = match via {
            Via::Udp(_) | Via::Punched { .. } => UDP_OVERHEAD,
            _ => STREAM_OVERHEAD,
        };
        self.hosts[host].bytes += u64::from(datagram.size() + overhead);
    }

    fn schedule(&mut self, at: Instant, in_flight: InFlight) {
        self.serial += 1;
        self.in_flight.insert((at, self.serial), in_flight);
    }
}
