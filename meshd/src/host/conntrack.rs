//! Deletes tracked connections whose fate was decided under rules that no longer hold.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use anyhow::Context;
use meshd_cni::netlink::Netlink;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Status, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::model::STEER_MARK;
use crate::plan::Plan;

const GET_STATISTICS: u8 = 5;

fn message(inner: ConntrackMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0), inner)
}

/// The cheapest request that the kernel answers.
pub(super) fn ping() -> io::Result<()> {
    let request = ConntrackMessage::Other { message_type: GET_STATISTICS, attributes: Vec::new() };
    Netlink::<NetfilterMessage>::open(NETLINK_NETFILTER)?.request(message(request), 0).map(drop)
}

/// A connection that is still repeating its SYN starts over, and so takes the new way.
pub(super) async fn forget_unanswered(plan: &Plan) -> anyhow::Result<()> {
    let steering = &plan.steering;
    let addresses: BTreeSet<_> = (steering.all.iter().chain(&steering.from_services).copied())
        .chain(steering.ports.iter().map(|port| port.ip()))
        .chain(plan.vips.iter().map(|vip| vip.address.ip()))
        .collect();
    forget(move |flow| {
        !flow.answered && (flow.steered || flow.addresses.iter().any(|ip| addresses.contains(ip)))
    })
    .await
}

pub(super) async fn forget_addresses(addresses: BTreeSet<IpAddr>) -> anyhow::Result<()> {
    forget(move |flow| flow.addresses.iter().any(|ip| addresses.contains(ip))).await
}

/// A UDP client that keeps its port would otherwise never reach the pod that has taken a host port.
pub(super) async fn forget_udp_to(ports: BTreeSet<u16>) -> anyhow::Result<()> {
    let own: Vec<_> = nix::ifaddrs::getifaddrs()?.filter_map(|link| link.address).collect();
    let own: BTreeSet<IpAddr> = (own.iter())
        .filter_map(|address| {
            address
                .as_sockaddr_in()
                .map(|v4| v4.ip().into())
                .or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        })
        .collect();
    forget(move |flow| {
        flow.udp_to.is_some_and(|(ip, port)| ports.contains(&port) && own.contains(&ip))
    })
    .await
}

/// The destination of a tuple, if that is UDP's.
fn udp_destination(tuple: &[Tuple]) -> Option<(IpAddr, u16)> {
    let (mut ip, mut port) = (None, None);
    for part in tuple {
        match part {
            Tuple::Ip(ips) => {
                ip = ips.iter().find_map(|end| {
                    if let IPTuple::DestinationAddress(ip) = end { Some(*ip) } else { None }
                })
            }
            Tuple::Proto(fields) if fields.contains(&ProtoTuple::Protocol(Protocol::Udp)) => {
                port = fields.iter().find_map(|field| {
                    if let ProtoTuple::DestinationPort(port) = field { Some(*port) } else { None }
                });
            }
            _ => {}
        }
    }
    ip.zip(port)
}

#[derive(Default)]
struct Flow {
    udp_to: Option<(IpAddr, u16)>,
    /// Of both directions.
    addresses: Vec<IpAddr>,
    answered: bool,
    steered: bool,
}

impl Flow {
    fn of(attributes: &[ConntrackAttribute]) -> Self {
        let mut flow = Self::default();
        for attribute in attributes {
            if let ConntrackAttribute::CtaTupleOrig(tuple) = attribute {
                flow.udp_to = udp_destination(tuple);
            }
            match attribute {
                ConntrackAttribute::CtaTupleOrig(tuple)
                | ConntrackAttribute::CtaTupleReply(tuple) => {
                    let ips = tuple
                        .iter()
                        .flat_map(|part| if let Tuple::Ip(ips) = part { &ips[..] } else { &[] });
                    flow.addresses.extend(ips.filter_map(|ip| match ip {
                        IPTuple::SourceAddress(ip) | IPTuple::DestinationAddress(ip) => Some(*ip),
                        _ => None,
                    }));
                }
                ConntrackAttribute::CtaStatus(status) => {
                    flow.answered = status.contains(Status::SeenReply)
                }
                ConntrackAttribute::CtaMark(mark) => flow.steered = mark & STEER_MARK != 0,
                _ => {}
            }
        }
        flow
    }
}

async fn forget(is_stale: impl Fn(&Flow) -> bool + Send + 'static) -> anyhow::Result<()> {
    let work = move || -> io::Result<()> {
        let (mut netlink, mut deletions) =
            (Netlink::<NetfilterMessage>::open(NETLINK_NETFILTER)?, Vec::new());
        netlink.dump(message(ConntrackMessage::Get(Vec::new())), |message| {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut attributes)) =
                message.inner
                && is_stale(&Flow::of(&attributes))
            {
                attributes
                    .retain(|attribute| matches!(attribute, ConntrackAttribute::CtaTupleOrig(_)));
                // A deletion that names no tuple would empty the whole table.
                if !attributes.is_empty() {
                    deletions.push(NetfilterMessage::new(
                        message.header,
                        ConntrackMessage::Delete(attributes),
                    ));
                }
            }
        })?;
        for deletion in deletions {
            // It may have expired meanwhile.
            let _ = netlink.request(deletion, 0);
        }
        Ok(())
    };
    tokio::task::spawn_blocking(work).await?.context("cannot clear stale connections")
}
