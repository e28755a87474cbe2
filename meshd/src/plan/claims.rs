//! This node's own blocks, and what to claim when it has none that it can use.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnetwork::IpNetwork;
use meshd_cni::block::{host_bits, offset};

use super::roster::Roster;
use super::{Choices, Plan};
use crate::model::{Block, HostFacts, Problem, around, contains, overlaps};

/// Every claimed block has 256 addresses, so that names alone keep claims apart.
const BLOCK_BITS: u8 = 8;
/// Room for 1,024 nodes.
const DEFAULT_POOL_V4: (IpAddr, u8) = (IpAddr::V4(Ipv4Addr::new(10, 244, 0, 0)), 14);
const DEFAULT_POOL_V6: (IpAddr, u8) =
    (IpAddr::V6(Ipv6Addr::new(0xfd6d, 0x6573, 0x6864, 0, 0, 0, 0, 0)), 104);
/// Enough for many nodes that start together to each find one of their own.
const CANDIDATES: usize = 128;
/// How long the controller manager gets to hand out a CIDR, if it has handed out none, and if it has.
const GRACE: Duration = Duration::from_secs(3);
const LONG_GRACE: Duration = Duration::from_secs(30);

/// A family in which this node needs a block.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shortage {
    pub(crate) candidates: Vec<Block>,
    /// How long to wait before claiming.
    pub(crate) grace: Duration,
}

fn pool(choices: &Choices, is_v4: bool) -> Option<IpNetwork> {
    let (base, prefix) = if is_v4 { DEFAULT_POOL_V4 } else { DEFAULT_POOL_V6 };
    let chosen = choices.pools.iter().copied().find(|pool| pool.is_ipv4() == is_v4);
    chosen.or(IpNetwork::new(base, prefix).ok())
}

/// Any other claim could draw traffic that is not for pods at all.
pub(super) fn is_claimable(choices: &Choices, block: Block) -> bool {
    let cidr = block.cidr();
    host_bits(cidr) == BLOCK_BITS
        && pool(choices, cidr.is_ipv4()).is_some_and(|pool| contains(pool, cidr))
}

pub(super) fn own_blocks(
    choices: &Choices,
    roster: &mut Roster<'_>,
    facts: &HostFacts,
    plan: &mut Plan,
) {
    let (snapshot, me) = (roster.snapshot, &choices.node);
    let given: Vec<IpNetwork> =
        snapshot.nodes[me].pod_cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect();
    let held = roster.blocks_of(me);
    let mut families: Vec<bool> = given.iter().map(IpNetwork::is_ipv4).collect();
    if families.is_empty() {
        families.extend(snapshot.service.vips.iter().map(|vip| vip.is_ipv4()));
        families.extend(choices.pools.iter().map(IpNetwork::is_ipv4));
    }
    families.extend(held.iter().map(|block| block.cidr().is_ipv4()));

    for is_v4 in [true, false].into_iter().filter(|family| families.contains(family)) {
        let block = held.iter().find(|block| block.cidr().is_ipv4() == is_v4);
        let clash = block.and_then(|block| Some((block, facts.clash(block.cidr())?)));
        if let (Some(block), None) = (block, clash) {
            plan.blocks.push(*block);
            continue;
        }
        if let Some((block, needed)) = clash {
            plan.problems.insert(Problem::new(
                "PodCIDRClash",
                format!("The pod CIDR {block} of {me} overlaps {needed}, which the host needs."),
                "meshd claims another block for this node; restart any pods that run on it.",
            ));
        }
        let Some(pool) = pool(choices, is_v4) else { continue };
        let candidates = free_blocks(pool, roster, facts);
        if candidates.is_empty() {
            plan.problems.insert(Problem::new(
                "PoolExhausted",
                format!("{me} needs a pod CIDR, and {pool} has no free block."),
                "Set MESHD_POD_CIDR to a larger range that no node's LAN uses.",
            ));
        }
        let grace = match (given.is_empty() && held.is_empty(), snapshot.claims.is_empty()) {
            (true, _) if snapshot.nodes.values().any(|node| !node.pod_cidrs.is_empty()) => {
                LONG_GRACE
            }
            (true, true) => GRACE,
            _ => Duration::ZERO,
        };
        plan.shortages.push(Shortage { candidates, grace });
    }
    // A pod gets all its families or none.
    if !plan.shortages.is_empty() {
        plan.blocks.clear();
    }
    // IPv6 comes first in a pod's addresses where the cluster says so.
    let first_is_v4 = families.first().copied();
    plan.blocks.sort_by_key(|block| Some(block.cidr().is_ipv4()) != first_is_v4);
}

fn free_blocks(pool: IpNetwork, roster: &Roster<'_>, facts: &HostFacts) -> Vec<Block> {
    let snapshot = roster.snapshot;
    let prefix = IpNetwork::from(pool.ip()).prefix() - BLOCK_BITS;
    let given = snapshot.nodes.values().flat_map(|node| &node.pod_cidrs);
    let members = snapshot.members.values().filter_map(|member| member.as_ref().as_ref().ok());
    let addresses = roster.addresses.keys().chain(members.flat_map(|member| &member.addresses));
    let taken: Vec<IpNetwork> = (given.filter_map(|cidr| Some(cidr.parse::<Block>().ok()?.cidr())))
        .chain(snapshot.claims.values().map(|claim| claim.block.cidr()))
        .chain(addresses.map(|ip| IpNetwork::from(*ip)))
        // The Service range is not published; it lies around its first address.
        .chain(snapshot.service.vips.iter().map(|vip| around(vip.ip(), 16)))
        .chain(facts.routes.iter().copied().filter(|route| route.prefix() >= prefix))
        .filter(|range| overlaps(*range, pool))
        .collect();
    let count = host_bits(pool).checked_sub(BLOCK_BITS).map_or(0, |bits| 1u128 << bits.min(16));
    (0..count)
        .filter_map(|index| {
            Block::new(around(offset(pool.network(), index << BLOCK_BITS), BLOCK_BITS)).ok()
        })
        .filter(|block| facts.clash(block.cidr()).is_none())
        .filter(|block| !taken.iter().any(|range| overlaps(*range, block.cidr())))
        .take(CANDIDATES)
        .collect()
}
