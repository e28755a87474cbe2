//! Applies what the tunnel reports about a peer: its traffic, handshakes and control messages.

use std::time::Duration;

use super::context::Context;
use super::message::{Arrival, Message, ProbeId, SenderState};
use super::path::Path;
use super::peer::Peer;
use super::timing::{
    ANSWER_VALIDITY, BUSY_TIME, DEFERRED_KEEPALIVE, IDLE_TIMEOUT, REPLY_TIME, SHORTEST_KEEPALIVE,
    WAKE_TIME,
};
use crate::model::{Traffic, TunnelEvent, Via, is_private};

/// With this many packets in one report (half a second), traffic may be saturating the link.
const BULK_PACKETS: u32 = 500;

impl Peer {
    pub(super) fn handle(&mut self, event: TunnelEvent, cx: &mut Context) {
        match event {
            TunnelEvent::Traffic(traffic) => self.record_traffic(traffic, cx),
            TunnelEvent::Session(Via::Udp(_))
            | TunnelEvent::Heard(Via::Udp(_))
            | TunnelEvent::Control(Via::Udp(_), _)
                if cx.site.tcp_only => {}
            TunnelEvent::Session(via) => {
                // Probes that left before there was a session went nowhere.
                if self.degraded_since.is_some() {
                    self.paths.iter_mut().for_each(Path::retry_now);
                }
                self.record_received(via, cx);
            }
            TunnelEvent::Heard(via) => self.record_received(via, cx),
            TunnelEvent::Control(via, bytes) => {
                if let Some(message) = Message::decode(&bytes) {
                    self.receive(via, message, cx);
                }
            }
        }
    }

    fn record_traffic(&mut self, traffic: Traffic, cx: &Context) {
        let now = cx.now();
        let is_first = now >= self.busy_until;
        if is_first {
            self.run = (now, 0);
        }
        self.run.1 = self.run.1.saturating_add(traffic.packets);
        self.is_brief = is_first && !traffic.large && self.selected.is_some();
        // The side that has begun the exchange finds out whether the path still works.
        if self.is_brief
            && self
                .last_received
                .is_none_or(|(_, at)| now - at > REPLY_TIME)
        {
            self.probe_selected_now();
            self.defers_keepalive |= self.has_recent_exchange(cx);
            self.last_exchange = Some(now);
        }
        self.busy_until = now + BUSY_TIME;
        self.wake_until(now + IDLE_TIMEOUT);
        if traffic.large {
            self.large_until = now + BUSY_TIME;
        }
        if traffic.packets >= BULK_PACKETS {
            self.bulk_until = now + BUSY_TIME;
        }
    }

    fn has_recent_exchange(&self, cx: &Context) -> bool {
        self.last_exchange
            .is_some_and(|at| cx.now() < at + DEFERRED_KEEPALIVE)
    }

    /// Records an authenticated packet. If it came on a path that this side has not confirmed, the
    /// peer may have moved, so both that path and the selected one are probed.
    fn record_received(&mut self, via: Via, cx: &Context) {
        self.last_received = Some((via, cx.now()));
        self.handshakes = None;
        self.answering_until = cx.now() + self.allow(WAKE_TIME, 2, cx);
        let validity = self.allow(ANSWER_VALIDITY, 2, cx);
        let path = self.learn(via);
        let unconfirmed = !path.alive && path.triggered_until.is_none_or(|until| until <= cx.now());
        path.last_received = Some(cx.now());
        if unconfirmed {
            path.triggered_until = Some(cx.now() + validity);
            path.retry_now();
            self.probe_selected_now();
        }
    }

    fn receive(&mut self, via: Via, message: Message, cx: &mut Context) {
        let round_trip = self
            .selected()
            .and_then(|path| path.round_trip)
            .unwrap_or_default();
        match message {
            Message::Ping { probe, state } => {
                self.record_received(via, cx);
                self.last_ping = cx.now();
                self.defers_keepalive &= self.has_recent_exchange(cx);
                self.record_state(state);
                self.follow_selection(via, state, cx);
                let arrival = match via {
                    Via::Udp(to) | Via::Punched { to, .. } => Arrival::From(to),
                    Via::Relay(relay) => Arrival::Relayed(cx.leg_to(relay)),
                    _ => Arrival::OnStream,
                };
                cx.send(
                    self.id,
                    via,
                    &Message::Pong {
                        probe,
                        state: self.sender_state(via, cx),
                        arrival,
                    },
                    None,
                );
            }
            Message::Pong {
                probe,
                state,
                arrival,
            } => {
                self.record_state(state);
                self.answered(probe, via, arrival, cx);
                self.record_received(via, cx);
            }
            Message::MtuProbe { path, size } => {
                cx.send(self.id, via, &Message::MtuAck { path, size }, None)
            }
            Message::MtuAck { path, size } => {
                let probed = self.paths.iter_mut().filter(|probed| probed.id == path);
                probed.for_each(|probed| probed.mtu.acknowledged(size, cx.now()));
            }
            Message::Offer(_) | Message::Accept(_) if cx.site.tcp_only => {}
            Message::Offer(addresses) => {
                self.record_received(via, cx);
                if self.punch.offered(&addresses, round_trip, cx.now()) {
                    // The acceptance is sent twice. If it were lost, this side would punch alone,
                    // and leave conntrack entries that make the next try fail.
                    let accept = Message::Accept(cx.nat.offer(&cx.site));
                    (0..2).for_each(|_| cx.send(self.id, via, &accept, None));
                }
            }
            Message::Accept(addresses) => self.punch.accepted(&addresses, round_trip, cx.now()),
            // Nothing is sent to an address that the cluster does not know for the peer.
            Message::OpenPorts(address) | Message::PortsOpen(address)
                if self
                    .spec
                    .public
                    .iter()
                    .all(|known| known.ip() != address.ip()) => {}
            Message::OpenPorts(address) => {
                if self.punch.has_failed() && cx.now() < self.busy_until + WAKE_TIME {
                    self.birthday.asked(address, cx);
                }
            }
            Message::PortsOpen(address) => self.birthday.opened(address, cx),
            Message::Knock => self.record_received(via, cx),
            Message::Dialled => {
                let is_outside = |ip| {
                    !is_private(ip)
                        && cx.site.lans.iter().all(|lan| !lan.contains(ip))
                        && cx.site.external.iter().all(|own| own.ip() != ip)
                };
                let is_unaided = cx.site.mapped.is_none();
                if is_unaided && matches!(via, Via::Udp(source) if is_outside(source.ip())) {
                    cx.dialled_at = Some(cx.now());
                }
            }
        }
    }

    fn record_state(&mut self, state: SenderState) {
        self.apiserver_silent = state.apiserver_silent;
        // A message from before the peer selected a path can arrive late, so only messages on its
        // selected path set the keepalive.
        if state.selected {
            let asked = Duration::from_secs(state.keepalive.into());
            self.peer_keepalive = (state.keepalive > 0).then(|| asked.max(SHORTEST_KEEPALIVE));
        }
    }

    /// A home relay uses the path that the node selected, so that one keepalive serves both.
    fn follow_selection(&mut self, via: Via, state: SenderState, cx: &Context) {
        let theirs = self.paths.iter().find(|path| path.via == via && path.alive);
        if state.selected
            && self.peer_keepalive.is_some()
            && !cx.persistent_links.contains(&self.id)
            && let Some((theirs, ours)) = theirs.zip(self.selected())
            && self.rank(theirs, cx) <= self.rank(ours, cx)
        {
            self.selected = Some(via);
        }
    }

    fn answered(&mut self, probe: ProbeId, via: Via, arrival: Arrival, cx: &mut Context) {
        let Some(path) = self.paths.iter_mut().find(|path| path.id == probe.path) else {
            return;
        };
        let far_leg = match (path.via, arrival) {
            (Via::Relay(_), Arrival::Relayed(leg)) => Some(leg),
            _ => None,
        };
        let first_try = path.unanswered == 1;
        if !path.answered(probe.sequence, far_leg, cx.now() < self.bulk_until, cx) {
            return;
        }
        path.answered_on_same_path |= via == path.via;
        if self.selected.is_none_or(|selected| selected == path.via) {
            self.round_trip = path.round_trip.unwrap_or_default();
        }
        if let (Via::Udp(to), Arrival::From(address)) = (path.via, arrival) {
            let before = cx.nat.public();
            let now = cx.now();
            // A peer that is reached both on the LAN and by its public address sees two sources.
            let is_spare = matches!(
                self.selected,
                Some(Via::Udp(selected)) if selected != to && selected.is_ipv4() == to.is_ipv4()
            );
            if !is_spare {
                cx.nat
                    .observed(address, self.id, &cx.persistent_links, &cx.site, now);
            }
            let moved = before.is_some_and(|before| before.ip() != address.ip());
            if let Some((_, quiet)) = self.keepalive_probe.take_if(|(sent, _)| *sent == probe)
                && first_try
                && !moved
            {
                cx.nat.mapping_expired(quiet, now);
            }
        }
    }
}
