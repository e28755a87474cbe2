//! The plan as nftables rules.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use meshd_cni::block::LINK_PREFIX;

use super::ruleset::{Chain, Ruleset, TABLE};
use super::{PodRules, Ports, host_ports, policing};
use crate::model::{BYPASS_MARK, Block, INTERFACE, STEER_MARK, Slot, pod_links};
use crate::plan::{Plan, Reach};

/// Before connection tracking.
const SCREEN_PRIORITY: i32 = -300;
/// Before kube-proxy's DNAT in every mode, and so instead of it.
const DNAT_PRIORITY: i32 = -110;
/// After all DNAT, so that a connection's real destination is known.
const STEER_PRIORITY: i32 = -90;
const SNAT_PRIORITY: i32 = 90;
/// After all SNAT, so that a packet is seen as it would leave.
const GUARD_PRIORITY: i32 = 110;

/// One of this node's blocks, with nftables' words for its family.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub(super) block: Block,
    /// `ip` or `ip6`.
    pub(super) ip: &'static str,
    /// The digit that ends the names of this family's sets.
    pub(super) v: u8,
}

impl Family {
    pub(super) fn of(block: Block) -> Self {
        if block.cidr().is_ipv4() {
            Self { block, ip: "ip", v: 4 }
        } else {
            Self { block, ip: "ip6", v: 6 }
        }
    }

    pub(super) fn has(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == (self.v == 4)
    }
}

pub(super) fn render(plan: &Plan, pods: &PodRules, ports: Ports) -> Ruleset {
    let families: Vec<_> = plan.blocks.iter().copied().map(Family::of).collect();
    let mut rules = Ruleset::default();
    families.iter().for_each(|family| sets(&mut rules, plan, *family));
    screen(&mut rules, &families);
    vip(&mut rules, plan, &families);
    steer(&mut rules, &families);
    forward(&mut rules);
    snat(&mut rules, plan, &families);
    guard(&mut rules, &families, ports.public);
    if ports.streams != ports.public {
        rules.chain("translate").rule(format!(
            "tcp dport {} fib daddr type local dnat to :{}",
            ports.public, ports.streams
        ));
    }
    host_ports::render(&mut rules, &pods.host_ports, &plan.service_addresses, &families);
    policing::render(&mut rules, &pods.policy, &families);
    rules
}

/// Scripts that drop every rule about this node's own blocks. Its pods are cut off instead, and
/// other nodes' blocks stay guarded.
pub(super) fn giving_way() -> [String; 3] {
    let flush = ["screen", "snat_out", "guard"]
        .map(|chain| format!("flush chain inet {TABLE} {chain}\n"))
        .concat();
    let guard = |ip, v| {
        format!(
            "add rule inet {TABLE} guard oifname != \"{INTERFACE}\" {ip} daddr @routed{v} drop\n"
        )
    };
    [
        format!("{flush}add rule inet {TABLE} screen iifname \"{LINK_PREFIX}*\" drop\n"),
        guard("ip", 4),
        guard("ip6", 6),
    ]
}

fn sets(rules: &mut Ruleset, plan: &Plan, family: Family) {
    let (Family { v, .. }, steering) = (family, &plan.steering);
    let mut addresses = |name: &str, ips: &BTreeSet<IpAddr>| {
        rules.set(
            format!("{name}{v}"),
            format!("type ipv{v}_addr;"),
            ips.iter().filter(|ip| family.has(**ip)),
        );
    };
    addresses("steer_all", &steering.all);
    addresses("steer_pods", &steering.from_pods);
    addresses("steer_services", &steering.from_services);
    addresses("lifelines", &steering.lifelines);
    let mut ports = |name: &str, ports: &BTreeSet<SocketAddr>| {
        let ports = ports
            .iter()
            .filter(|port| family.has(port.ip()))
            .map(|port| format!("{} . {}", port.ip(), port.port()));
        rules.set(format!("{name}{v}"), format!("type ipv{v}_addr . inet_service;"), ports);
    };
    ports("steer_ports", &steering.ports);
    ports("exempt_ports", &steering.exempt_ports);
    // nftables cannot compare two fields. Every slot is listed, so a new pod changes nothing here.
    let pods = Block::slots(&plan.blocks).map(|slot| family.block.address(Slot(slot)));
    rules.set(
        format!("hairpin{v}"),
        format!("type ipv{v}_addr . ipv{v}_addr;"),
        pods.map(|ip| format!("{ip} . {ip}")),
    );
    let ranges = format!("type ipv{v}_addr; flags interval;");
    for (name, wanted) in [("routed", Reach::Routed), ("shadowed", Reach::Shadowed)] {
        let blocks = plan
            .remote_blocks
            .iter()
            .filter(|(block, reach)| **reach == wanted && family.has(block.overlay()));
        rules.set(format!("{name}{v}"), ranges.clone(), blocks.map(|(block, _)| block));
    }
    let unmasked = plan.no_masquerade.iter().filter(|range| family.has(range.ip()));
    rules.set(format!("unmasked{v}"), ranges + " auto-merge;", unmasked);
}

/// Lets packets pass whose `key` (`iifname` or `oifname`) is a link that pod addresses belong on.
fn accept_pod_links(chain: &mut Chain, key: &str) {
    for link in pod_links() {
        chain.rule(format!("{key} \"{link}\" accept"));
    }
}

/// A pod sends only from its own address, and nobody outside sends from or to a pod's.
fn screen(rules: &mut Ruleset, families: &[Family]) {
    let chain = rules.hook("screen", "filter", "prerouting", SCREEN_PRIORITY);
    chain.rule(format!("iifname \"{LINK_PREFIX}*\" fib saddr . iif oif missing drop"));
    accept_pod_links(chain, "iifname");
    for Family { block, ip, v } in families {
        chain.rule(format!("{ip} daddr {block} {ip} saddr != @unmasked{v} drop"));
        chain.rule(format!("{ip} saddr {block} drop"));
        chain.rule(format!("{ip} saddr @routed{v} drop"));
    }
}

fn vip(rules: &mut Ruleset, plan: &Plan, families: &[Family]) {
    rules.hook("dnat_in", "nat", "prerouting", DNAT_PRIORITY).rule("jump translate");
    rules.hook("dnat_out", "nat", "output", DNAT_PRIORITY).rule("jump translate");
    let chain = rules.chain("translate");
    for vip in &plan.vips {
        let Some(Family { ip, .. }) = families.iter().find(|family| family.has(vip.address.ip()))
        else {
            continue;
        };
        let matches = format!("{ip} daddr {} tcp dport {}", vip.address.ip(), vip.address.port());
        for (target, left) in vip.targets.iter().zip((1..=vip.targets.len()).rev()) {
            // `numgen` would need one more module.
            let share = match left {
                1 => String::new(),
                _ => format!(" meta random <= {}", u32::MAX / left as u32),
            };
            chain.rule(format!("{matches}{share} dnat {ip} to {}", target.address));
        }
    }
}

/// Whether a connection goes into the mesh is decided on its first packet and kept in its conntrack
/// mark, so no change of plan moves a connection that is running, and no reply is ever steered away
/// from where its request came in.
fn steer(rules: &mut Ruleset, families: &[Family]) {
    let (is_first, pods) = ("ct status & confirmed == 0", format!("iifname \"{LINK_PREFIX}*\""));
    let mark = format!("ct mark & {STEER_MARK} != 0");
    let restore = format!("meta mark set meta mark | {STEER_MARK}");
    rules
        .hook("steer_in", "filter", "prerouting", STEER_PRIORITY)
        .rule(format!("{is_first} jump choose_in"))
        .rule(format!("{mark} iifname != \"{INTERFACE}\" {restore}"));
    rules
        .hook("steer_out", "route", "output", STEER_PRIORITY)
        .rule(format!("meta mark & {BYPASS_MARK} != 0 accept"))
        .rule(format!("{is_first} jump choose"))
        .rule(format!("{mark} {restore}"));
    rules.chain("take").rule(format!("ct mark set ct mark | {STEER_MARK}"));

    let chain = rules.chain("choose_in");
    for Family { ip, v, .. } in families {
        chain.rule(format!("iifname \"{INTERFACE}\" {ip} saddr @shadowed{v} goto take"));
        chain.rule(format!("{ip} daddr . tcp dport @exempt_ports{v} return"));
        chain.rule(format!("{pods} {ip} daddr @steer_pods{v} goto take"));
        chain.rule(format!("{pods} {ip} daddr @shadowed{v} {ip} daddr != @lifelines{v} goto take"));
    }
    chain.rule(format!("{pods} goto choose")).rule("ct status dnat goto choose");
    let chain = rules.chain("choose");
    for Family { ip, v, .. } in families {
        chain.rule(format!("{ip} daddr . tcp dport @exempt_ports{v} return"));
        chain.rule(format!("{ip} daddr @steer_all{v} goto take"));
        chain.rule(format!("{ip} daddr . tcp dport @steer_ports{v} goto take"));
        chain.rule(format!("ct status dnat {ip} daddr @steer_services{v} goto take"));
        chain.rule(format!("ct status dnat {ip} daddr @shadowed{v} goto take"));
    }
}

/// The mesh is no way into this node's LAN, nor its LAN a way into the mesh, except through a Service.
fn forward(rules: &mut Ruleset) {
    rules
        .hook("forward", "filter", "forward", 0)
        .rule(format!("meta mark & {STEER_MARK} != 0 oifname != \"{INTERFACE}\" drop"))
        .rule("ct state established,related accept")
        .rule("ct status dnat accept")
        .rule(format!("iifname \"{INTERFACE}\" goto leave_mesh"))
        .rule(format!("oifname \"{INTERFACE}\" goto enter_mesh"));
    for (name, key) in [("leave_mesh", "oifname"), ("enter_mesh", "iifname")] {
        let chain = rules.chain(name);
        accept_pod_links(chain, key);
        chain.rule("drop");
    }
}

fn snat(rules: &mut Ruleset, plan: &Plan, families: &[Family]) {
    let chain = rules.hook("snat_out", "nat", "postrouting", SNAT_PRIORITY);
    for Family { block, ip, v } in families {
        let overlay = format!("snat {ip} to {}", block.overlay());
        chain.rule(format!("oifname \"{INTERFACE}\" {ip} saddr != {block} {overlay}"));
        chain.rule(format!("{ip} saddr . {ip} daddr @hairpin{v} {overlay}"));
        // Replies to a pod always return through its node, so kube-proxy need not hide its address.
        for link in [INTERFACE, &format!("{LINK_PREFIX}*")] {
            chain.rule(format!(
                "ct status dnat oifname \"{link}\" {ip} saddr {block} snat {ip} to {ip} saddr"
            ));
        }
    }
    accept_pod_links(chain, "oifname");
    for family @ Family { block, ip, v } in families {
        chain.rule(format!("{ip} saddr {block} {ip} daddr != @unmasked{v} masquerade"));
        // Under IPVS the VIP is a local address, and so the source of the host's connections to it.
        for vip in plan.vips.iter().filter(|vip| family.has(vip.address.ip())) {
            chain.rule(format!("{ip} saddr {} masquerade", vip.address.ip()));
        }
    }
}

/// Nothing that belongs in the mesh leaves another way, with or without the daemon.
fn guard(rules: &mut Ruleset, families: &[Family], port: u16) {
    let chain = rules.hook("guard", "filter", "postrouting", GUARD_PRIORITY);
    // A peer's endpoint that lies in a pod CIDR would send the tunnel through itself.
    chain.rule(format!(
        "meta mark & {BYPASS_MARK} != 0 udp sport {port} oifname \"{INTERFACE}\" drop"
    ));
    chain.rule(format!("meta mark & {BYPASS_MARK} != 0 accept"));
    accept_pod_links(chain, "oifname");
    // With the daemon dead, the host's new connections stay on the underlay for good.
    chain.rule(format!("meta mark & {STEER_MARK} != 0 ct status confirmed drop"));
    chain.rule(format!("meta mark & {STEER_MARK} != 0 ct mark set ct mark & {}", !STEER_MARK));
    for Family { block, ip, v } in families {
        chain.rule(format!("{ip} daddr @routed{v} drop"));
        chain.rule(format!("{ip} daddr {block} drop"));
        chain.rule(format!("{ip} saddr {block} {ip} daddr != @unmasked{v} drop"));
    }
}
