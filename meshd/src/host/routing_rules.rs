//! Policy routing: steered packets go into the mesh, and pods' addresses are looked up in the main
//! table before a VPN's own table can take them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use futures::TryStreamExt;
use ipnetwork::IpNetwork;
use meshd_cni::block::host_bits;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use rtnetlink::packet_route::{AddressFamily, IpProtocol};
use rtnetlink::{Handle, IpVersion};

use super::route::MAIN;
use crate::model::{BYPASS_MARK, STEER_MARK, Slot, around};
use crate::plan::{Plan, Reach};

pub(super) const STEER_TABLE: u32 = 51830;
/// All come before Tailscale's rules (5210 and up) and wg-quick's.
const OPEN_PRIORITY: u32 = 5181;
const CLOSED_PRIORITY: u32 = 5182;
const STEER_PRIORITY: u32 = 5183;
const PODS_PRIORITY: u32 = 5184;
/// Blocks are gathered into a /16 or a /48, so that most clusters need one rule per family.
const RANGE_BITS_V4: u8 = 32 - 16;
const RANGE_BITS_V6: u8 = 128 - 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rule {
    Steer {
        is_v4: bool,
    },
    /// Where there is no firewall to mark connections, those to this TCP port are steered.
    SteerPort(SocketAddr),
    /// Only routes within the range count, so the default route and wider ones stay as they were.
    Pods(IpNetwork),
    /// Where there is no firewall, nothing is routed from a pod's link but what this lets past
    /// [`Self::ClosedFrom`], and nothing to an isolated pod.
    OpenFrom {
        slot: Slot,
        ip: IpAddr,
    },
    ClosedTo(IpAddr),
    ClosedFrom {
        slot: Slot,
        is_v4: bool,
    },
}

pub(super) fn wanted(plan: &Plan) -> BTreeSet<Rule> {
    let routed = plan.remote_blocks.iter().filter(|(_, reach)| **reach == Reach::Routed);
    let ranges = plan.blocks.iter().chain(routed.map(|(block, _)| block)).map(|block| {
        let cidr = block.cidr();
        let least = if cidr.is_ipv4() { RANGE_BITS_V4 } else { RANGE_BITS_V6 };
        Rule::Pods(around(cidr.ip(), host_bits(cidr).max(least)))
    });
    plan.blocks
        .iter()
        .map(|block| Rule::Steer { is_v4: block.cidr().is_ipv4() })
        .chain(ranges)
        .collect()
}

impl Rule {
    fn of(message: &RuleMessage) -> Option<Self> {
        let has = |attribute| message.attributes.contains(&attribute);
        let (is_v4, is_at) = (message.header.family == AddressFamily::Inet, |priority| {
            has(RuleAttribute::Priority(priority))
        });
        let slot = message.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::Iifname(name) => Slot::of_link(name),
            _ => None,
        });
        message.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::FwMark(STEER_MARK) if is_at(STEER_PRIORITY) => {
                Some(Self::Steer { is_v4 })
            }
            RuleAttribute::Destination(ip) if is_at(STEER_PRIORITY) => {
                message.attributes.iter().find_map(|attribute| match attribute {
                    RuleAttribute::DestinationPortRange(ports) => {
                        Some(Self::SteerPort((*ip, ports.start).into()))
                    }
                    _ => None,
                })
            }
            RuleAttribute::Destination(ip) if is_at(PODS_PRIORITY) => {
                IpNetwork::new(*ip, message.header.dst_len).ok().map(Self::Pods)
            }
            RuleAttribute::Source(ip) if is_at(OPEN_PRIORITY) => {
                Some(Self::OpenFrom { slot: slot?, ip: *ip })
            }
            RuleAttribute::Destination(ip) if is_at(CLOSED_PRIORITY) => Some(Self::ClosedTo(*ip)),
            RuleAttribute::Iifname(_) if is_at(CLOSED_PRIORITY) => {
                Some(Self::ClosedFrom { slot: slot?, is_v4 })
            }
            _ => None,
        })
    }

    fn describe(self, message: &mut RuleMessage) {
        use RuleAttribute::{
            Destination, FwMark, FwMask, Goto, Iifname, Priority, Protocol, Source,
            SuppressPrefixLen, Table,
        };
        let (is_v4, attributes) = match self {
            Self::Steer { is_v4 } => (
                is_v4,
                vec![
                    Priority(STEER_PRIORITY),
                    Table(STEER_TABLE),
                    FwMark(STEER_MARK),
                    FwMask(STEER_MARK),
                ],
            ),
            Self::SteerPort(to) => {
                message.header.dst_len = IpNetwork::from(to.ip()).prefix();
                let port = RulePortRange { start: to.port(), end: to.port() };
                let attributes = vec![
                    Priority(STEER_PRIORITY),
                    Table(STEER_TABLE),
                    Destination(to.ip()),
                    RuleAttribute::IpProtocol(IpProtocol::Tcp),
                    RuleAttribute::DestinationPortRange(port),
                    FwMark(0),
                    FwMask(BYPASS_MARK),
                ];
                (to.is_ipv4(), attributes)
            }
            Self::Pods(range) => {
                message.header.dst_len = range.prefix();
                let wider = SuppressPrefixLen(u32::from(range.prefix()) - 1);
                (
                    range.is_ipv4(),
                    vec![Priority(PODS_PRIORITY), Table(MAIN), Destination(range.ip()), wider],
                )
            }
            Self::OpenFrom { slot, ip } => {
                message.header.src_len = IpNetwork::from(ip).prefix();
                (
                    ip.is_ipv4(),
                    vec![
                        Priority(OPEN_PRIORITY),
                        Iifname(slot.link_name()),
                        Source(ip),
                        Goto(STEER_PRIORITY),
                    ],
                )
            }
            Self::ClosedTo(ip) => {
                message.header.dst_len = IpNetwork::from(ip).prefix();
                (ip.is_ipv4(), vec![Priority(CLOSED_PRIORITY), Destination(ip)])
            }
            Self::ClosedFrom { slot, is_v4 } => {
                (is_v4, vec![Priority(CLOSED_PRIORITY), Iifname(slot.link_name())])
            }
        };
        message.header.action = match self {
            Self::Steer { .. } | Self::SteerPort(_) | Self::Pods(_) => RuleAction::ToTable,
            Self::OpenFrom { .. } => RuleAction::Goto,
            Self::ClosedTo(_) | Self::ClosedFrom { .. } => RuleAction::Blackhole,
        };
        message.header.family = if is_v4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
        (message.header.table, message.attributes) = (0, attributes);
        // systemd-networkd deletes other programs' rules, but for the kernel's.
        message.attributes.push(Protocol(libc::RTPROT_KERNEL.into()));
    }
}

pub(super) async fn apply(netlink: &Handle, wanted: &BTreeSet<Rule>) -> anyhow::Result<()> {
    let mut missing = wanted.clone();
    for version in [IpVersion::V4, IpVersion::V6] {
        // A kernel without IPv6 has no such rules to list.
        let present: Vec<_> =
            netlink.rule().get(version).execute().try_collect().await.unwrap_or_default();
        for message in present {
            if Rule::of(&message).is_some_and(|rule| !missing.remove(&rule)) {
                netlink
                    .rule()
                    .del(message)
                    .execute()
                    .await
                    .context("cannot remove a routing rule")?;
            }
        }
    }
    for rule in missing {
        let mut request = netlink.rule().add();
        rule.describe(request.message_mut());
        request
            .execute()
            .await
            .context("cannot add a routing rule; the kernel needs CONFIG_IP_MULTIPLE_TABLES")?;
    }
    Ok(())
}
