//! WireGuard's handshake messages and timers.
//!
//! The path simulator in `meshd-core` models these rules, and must change when they do.

use std::time::Duration;

use boringtun::noise::errors::WireGuardError;
use boringtun::noise::handshake::parse_handshake_anon;
use boringtun::noise::{Packet, Tunn, TunnResult};
use boringtun::x25519;
use meshd_core::model::flow_log::DropCause;
use meshd_core::model::{PublicKey, Via};

use super::affinity::{index_of, lane_of_index};
use super::drops::DropReason;
use super::lane::{Lane, Session};
use super::members::Member;
use super::origin::Origin;
use super::rate_limit::HandshakeLimiter;
use super::send::Sender;
use meshd_core::model::tunnel_limits::{OVERDUE_REKEY, REVERSE_INITIATION_SPACING};

/// An initiation is the longest message that WireGuard sends by itself.
const INITIATION_LEN: usize = 148;
/// The least time between initiations that open a lane.
const LANE_INITIATION_SPACING: Duration = Duration::from_millis(500);
/// The pause that WireGuard prescribes between initiations.
const REKEY_TIMEOUT: Duration = Duration::from_secs(5);

/// This node's side of every handshake. Nothing else holds the private key.
pub(super) struct Handshakes {
    secret: x25519::StaticSecret,
    public: x25519::PublicKey,
    limiter: HandshakeLimiter,
}

/// The lane that a handshake is for.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) member: &'a Member,
    pub(super) lane: u8,
}

impl<'a> Target<'a> {
    pub(super) fn first(member: &'a Member) -> Self {
        Self { member, lane: 0 }
    }

    fn lock(self) -> parking_lot::MutexGuard<'a, Lane> {
        self.member.peer.lane(self.lane).lock()
    }

    fn send(self, sender: &mut Sender<'_>, via: Via, message: &[u8]) {
        sender.send_for_session(self.member, self.lane, via, message);
    }
}

impl Handshakes {
    pub(super) fn new(secret: x25519::StaticSecret) -> Self {
        let public = x25519::PublicKey::from(&secret);
        Self {
            secret,
            public,
            limiter: HandshakeLimiter::new(&public),
        }
    }

    /// Returns the lane's session, which is created on first use.
    fn session<'l>(&self, lane: &'l mut Lane, target: Target<'_>) -> &'l mut Session {
        lane.session.get_or_insert_with(|| {
            let secret = self.secret.clone();
            let key = target.member.key.0.into();
            let index = index_of(target.member.id, target.lane);
            let limiter = Some(self.limiter.unlimited());
            let tunn = Tunn::new(secret, key, None, None, index, limiter);
            Box::new(Session::new(tunn))
        })
    }

    /// Sends a new initiation without waiting for [`REKEY_TIMEOUT`], since the caller sets the
    /// pace.
    ///
    /// boringtun remembers only two initiations, so at that pace no handshake completes on a link
    /// whose round trip takes seconds. Once a response has come too late, the timeout applies.
    pub(super) fn initiate(&self, sender: &mut Sender<'_>, target: Target<'_>, vias: &[Via]) {
        let mut buffer = [0; INITIATION_LEN];
        let mut lane = target.lock();
        let now = sender.now();
        let session = self.session(&mut lane, target);
        let is_within = |time| session.initiated.is_some_and(|at| now - at < time);
        if (session.response_was_late && is_within(REKEY_TIMEOUT))
            || (target.lane > 0 && is_within(LANE_INITIATION_SPACING))
        {
            return;
        }
        session.initiated = Some(now);
        let outcome = session.tunn.format_handshake_initiation(&mut buffer, true);
        drop(lane);
        if let TunnResult::WriteToNetwork(initiation) = outcome {
            for via in vias {
                target.send(sender, *via, initiation);
            }
        }
    }

    /// Takes a handshake message that has come inside the peer's session.
    pub(super) fn receive_for_lane(
        &self,
        sender: &mut Sender<'_>,
        target: Target<'_>,
        via: Via,
        message: &[u8],
    ) {
        let drops = &sender.shared.drops;
        if !(1..sender.worker.count).contains(&target.lane) {
            return drops.count(DropReason::HandshakeRefused);
        }
        if !self.limiter.allow(via.into()) {
            return drops.count(DropReason::HandshakeBudget);
        }
        sender.shape(target.member, |sender, shaper| {
            shaper.keep_lanes_open(sender.now());
        });
        match Tunn::parse_incoming_packet(message) {
            Ok(Packet::HandshakeInit(_)) => self.respond(sender, target, via, message),
            Ok(Packet::HandshakeResponse(_)) => complete(sender, target, via, message),
            _ => drops.count(DropReason::Malformed),
        }
    }

    /// Takes any datagram that is not a data message.
    pub(super) fn receive(&self, sender: &mut Sender<'_>, origin: Origin, datagram: &[u8]) {
        let drops = &sender.shared.drops;
        let (verifier, address) = self.limiter.verifier(origin.via);
        let mut cookie = [0; INITIATION_LEN];
        let message = match verifier.verify_packet(address, datagram, &mut cookie) {
            Ok(message) => message,
            Err(TunnResult::WriteToNetwork(reply)) => {
                return sender.send_plain(origin.via, reply, None);
            }
            Err(_) => return drops.count(DropReason::Malformed),
        };
        // A cookie reply has no MAC. If it counted, anyone could use up an address's budget.
        if !matches!(message, Packet::PacketCookieReply(_)) && !self.limiter.allow(origin) {
            return drops.count(DropReason::HandshakeBudget);
        }
        let members = sender.members();
        let member = match &message {
            Packet::HandshakeInit(init) => parse_handshake_anon(&self.secret, &self.public, init)
                .ok()
                .and_then(|half| members.with_key(PublicKey(half.peer_static_public))),
            Packet::HandshakeResponse(reply) => members.get(lane_of_index(reply.receiver_idx).0),
            Packet::PacketCookieReply(reply) => members.get(lane_of_index(reply.receiver_idx).0),
            Packet::PacketData(_) => None,
        };
        let Some(member) = member.filter(|member| member.may_use(origin.via)) else {
            return drops.count(DropReason::NoPeer);
        };
        let target = Target::first(member);
        match message {
            Packet::HandshakeInit(_) => self.respond(sender, target, origin.via, datagram),
            _ => complete(sender, target, origin.via, datagram),
        }
    }

    /// An initiation arrives on several paths, and the first of them may work in one direction
    /// only. WireGuard would refuse the later copies as replays, so they get the same response.
    fn respond(&self, sender: &mut Sender<'_>, target: Target<'_>, via: Via, initiation: &[u8]) {
        let now = sender.now();
        let mut lane = target.lock();
        let last_handshake = lane.counters().last_handshake;
        let session = self.session(&mut lane, target);
        let is_copy = session
            .answered
            .as_ref()
            .is_some_and(|(last, _)| last == initiation);
        if !is_copy {
            let may_initiate = [last_handshake, session.reverse_initiated]
                .into_iter()
                .flatten()
                .all(|at| now - at >= REVERSE_INITIATION_SPACING);
            let mut buffer = [0; INITIATION_LEN];
            match session.tunn.decapsulate(None, initiation, &mut buffer) {
                TunnResult::WriteToNetwork(response) => {
                    session.record_response(initiation, response);
                }
                // This is a replay, or the peer's clock was set back. Such a peer can no longer
                // initiate, but it can respond, so this side initiates.
                TunnResult::Err(WireGuardError::WrongTai64nTimestamp) if may_initiate => {
                    session.reverse_initiated = Some(now);
                    drop(lane);
                    return self.initiate(sender, target, &[via]);
                }
                _ => return sender.shared.drops.count(DropReason::HandshakeRefused),
            }
        }
        if let Some((_, response)) = session.answered.clone() {
            drop(lane);
            target.send(sender, via, &response);
        }
    }

    /// Resets the rate limits and runs every peer's timers.
    pub(super) fn tick(&self, sender: &mut Sender<'_>) {
        self.limiter.reset();
        for member in sender.members().iter() {
            for lane in member.peer.lane_numbers() {
                run_timers(sender, Target { member, lane });
            }
        }
    }
}

/// Takes a handshake response or a cookie reply.
fn complete(sender: &mut Sender<'_>, target: Target<'_>, via: Via, reply: &[u8]) {
    let drops = &sender.shared.drops;
    let mut buffer = [0; INITIATION_LEN];
    let mut lane = target.lock();
    let Some(session) = lane.session.as_mut() else {
        return drops.count(DropReason::HandshakeRefused);
    };
    match session.tunn.decapsulate(None, reply, &mut buffer) {
        TunnResult::WriteToNetwork(keepalive) => {
            session.confirm_by_response(sender.now());
            let report = lane.session_report(via, sender.now());
            drop(lane);
            target.send(sender, via, keepalive);
            if target.lane == 0 {
                sender.shared.events.report(target.member.id, report);
                sender.start_session(target.member);
            }
        }
        // The response comes once on each path that the initiation took. The copies after the
        // first are refused, but that is expected, and is not counted.
        TunnResult::Err(error) if !session.confirmed => {
            session.response_was_late |= matches!(error, WireGuardError::UnexpectedPacket);
            drops.count(DropReason::HandshakeRefused);
        }
        _ => {}
    }
}

/// Without a route, the keepalives and initiations that the timers ask for are not sent, so an
/// idle peer costs no traffic.
fn run_timers(sender: &mut Sender<'_>, target: Target<'_>) {
    let drops = &sender.shared.drops;
    let now = sender.now();
    let mut buffer = [0; INITIATION_LEN];
    let mut lane = target.lock();
    for packet in lane.expire_staged(now) {
        drops.report(DropReason::NoPath, DropCause::PeerDown, &packet);
    }
    drops.add(DropReason::Incomplete, lane.reassembler.expire(now));
    lane.reader_changes = 0;
    let route = lane.route;
    let Some(session) = lane.session.as_mut() else {
        return;
    };
    let due = session.tunn.update_timers(&mut buffer);
    session.confirmed &= session.tunn.time_since_last_handshake().is_some();
    let is_overdue = session.confirmed
        && session
            .keys_changed
            .is_some_and(|at| now - at >= OVERDUE_REKEY);
    match (due, route) {
        (TunnResult::Err(_), _) => lane.session = None,
        (TunnResult::WriteToNetwork(message), Some(route)) => {
            drop(lane);
            target.send(sender, route.via, message);
        }
        (TunnResult::Done, Some(route)) if is_overdue => {
            // This does nothing while a handshake is in progress.
            let outcome = session.tunn.format_handshake_initiation(&mut buffer, false);
            drop(lane);
            if let TunnResult::WriteToNetwork(initiation) = outcome {
                target.send(sender, route.via, initiation);
            }
        }
        _ => {}
    }
}
