//! A rule of policy routing, as far as meshd sets or reads one.

use ipnetwork::IpNetwork;
pub(crate) use meshd_core::rule_order::FIRST_PRIORITY;
use meshd_core::rule_order::LAST_PRIORITY;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};

/// This table routes everything into `mesh0`.
pub(crate) const STEER_TABLE: u32 = 51830;
/// This one routes the node's own blocks to the sink.
pub(crate) const SINK_TABLE: u32 = STEER_TABLE + 1;
/// This one has the addresses for which no other table may have a route.
pub(super) const LAST_RESORT_TABLE: u32 = STEER_TABLE + 2;
/// The priorities before this one belong to the data plane.
pub(crate) const PODS_PRIORITY: u32 = LAST_PRIORITY;
pub(crate) const STEER_PRIORITY: u32 = PODS_PRIORITY - 1;
/// This is behind the kernel's own rules, and never moves.
pub(super) const LAST_RESORT_PRIORITY: u32 = 32768;
/// This tells meshd's rules from others at any priority. No link is in that group, so it changes
/// nothing.
const SIGNATURE: RuleAttribute = RuleAttribute::SuppressIfGroup(STEER_TABLE);

/// Applies to the packets that match all the fields that are present.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RoutingRule {
    pub(crate) priority: u32,
    pub(crate) is_v4: bool,
    pub(crate) from: Option<IpNetwork>,
    pub(crate) to: Option<IpNetwork>,
    pub(crate) link_in: Option<String>,
    pub(crate) link_out: Option<String>,
    /// This is only read. It tells a rule of release 0.1.0 from one that is wanted.
    pub(crate) tcp_port: Option<u16>,
    pub(crate) has_source_port: bool,
    /// The packet's mark must have the same bits under `mask` as this.
    pub(crate) mark: u32,
    pub(crate) mask: u32,
    /// Routes with a prefix no longer than this do not count.
    pub(crate) suppress_prefixlen: Option<u32>,
    pub(crate) action: Action,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Action {
    #[default]
    Nothing,
    Table(u32),
    /// Go on at the first rule of this priority.
    Goto(u32),
    Drop,
}

impl RoutingRule {
    pub(crate) fn new(priority: u32, is_v4: bool, action: Action) -> Self {
        Self {
            priority,
            is_v4,
            action,
            ..Self::default()
        }
    }

    pub(crate) fn towards(priority: u32, to: IpNetwork, action: Action) -> Self {
        Self {
            to: Some(to),
            ..Self::new(priority, to.is_ipv4(), action)
        }
    }

    pub(super) fn moved_ahead(&self, by: u32) -> Self {
        if self.priority == LAST_RESORT_PRIORITY {
            return self.clone();
        }
        let action = match self.action {
            Action::Goto(priority) => Action::Goto(priority - by),
            action => action,
        };
        Self {
            priority: self.priority - by,
            action,
            ..self.clone()
        }
    }

    /// Says whether it stops packets that the other rules would spare.
    pub(super) fn is_restrictive(&self) -> bool {
        self.action == Action::Drop || self.action == Action::Table(SINK_TABLE)
    }

    pub(super) fn of(
        RuleMessage {
            header, attributes, ..
        }: &RuleMessage,
    ) -> Self {
        let mut rule = Self::new(0, header.family == AddressFamily::Inet, Action::Nothing);
        for attribute in attributes {
            match attribute {
                RuleAttribute::Priority(priority) => rule.priority = *priority,
                RuleAttribute::Source(ip) => rule.from = IpNetwork::new(*ip, header.src_len).ok(),
                RuleAttribute::Destination(ip) => {
                    rule.to = IpNetwork::new(*ip, header.dst_len).ok()
                }
                RuleAttribute::IifName(name) => rule.link_in = Some(name.clone()),
                RuleAttribute::OifName(name) => rule.link_out = Some(name.clone()),
                RuleAttribute::DestinationPortRange(ports) => rule.tcp_port = Some(ports.start),
                RuleAttribute::SourcePortRange(_) => rule.has_source_port = true,
                RuleAttribute::FwMark(mark) => rule.mark = *mark,
                RuleAttribute::FwMask(mask) => rule.mask = *mask,
                // The kernel writes -1 for none.
                RuleAttribute::SuppressPrefixLen(length @ ..=128) => {
                    rule.suppress_prefixlen = Some(*length);
                }
                RuleAttribute::Table(id) if header.action == RuleAction::ToTable => {
                    rule.action = Action::Table(*id);
                }
                RuleAttribute::Goto(priority) => rule.action = Action::Goto(*priority),
                _ => {}
            }
        }
        if header.action == RuleAction::BlackHole {
            rule.action = Action::Drop;
        }
        rule
    }

    pub(super) fn message(self) -> RuleMessage {
        let mut message = RuleMessage::default();
        let (action, target) = match self.action {
            Action::Nothing => (RuleAction::Nop, None),
            Action::Table(id) => (RuleAction::ToTable, Some(RuleAttribute::Table(id))),
            Action::Goto(priority) => (RuleAction::Goto, Some(RuleAttribute::Goto(priority))),
            Action::Drop => (RuleAction::BlackHole, None),
        };
        let header = &mut message.header;
        header.family = if self.is_v4 {
            AddressFamily::Inet
        } else {
            AddressFamily::Inet6
        };
        header.src_len = self.from.map_or(0, |range| range.prefix());
        header.dst_len = self.to.map_or(0, |range| range.prefix());
        header.table = 0;
        header.action = action;
        // The kernel takes no wider range than this.
        let any_port = RuleAttribute::SourcePortRange(RulePortRange::new(1, 65534));
        let optional = [
            target,
            self.from.map(|range| RuleAttribute::Source(range.ip())),
            self.to.map(|range| RuleAttribute::Destination(range.ip())),
            self.link_in.map(RuleAttribute::IifName),
            self.link_out.map(RuleAttribute::OifName),
            self.has_source_port.then_some(any_port),
            self.suppress_prefixlen
                .map(RuleAttribute::SuppressPrefixLen),
        ];
        message.attributes = vec![
            RuleAttribute::Priority(self.priority),
            RuleAttribute::FwMark(self.mark),
            RuleAttribute::FwMask(self.mask),
            owner(),
            SIGNATURE,
        ];
        message.attributes.extend(optional.into_iter().flatten());
        message
    }
}

/// systemd-networkd deletes other programs' rules, except for those that seem to be the kernel's.
fn owner() -> RuleAttribute {
    RuleAttribute::Protocol(libc::RTPROT_KERNEL.into())
}

/// The rules of release 0.1.0 have no signature.
pub(super) fn is_ours(message: &RuleMessage) -> bool {
    let has = |attribute| message.attributes.contains(&attribute);
    let priority = RoutingRule::of(message).priority;
    has(SIGNATURE) || (has(owner()) && (FIRST_PRIORITY..=PODS_PRIORITY).contains(&priority))
}
