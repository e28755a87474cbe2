//! Tells the host's own addresses from others, and a pod's address from a forged one.
//!
//! Routing knows both best. On a kernel without `nft_fib_inet`, sets stand in for it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use meshd_core::model::{Block, Slot, bounds, merge_ranges, subnet_of};
use meshd_core::plan::Network;

use super::matches::{OWN_ADDRESSES, POD_LINKS};
use crate::netfilter::nftables::{AddressType, Element, Family, Field, Rule, SetType, Table};

/// This set has each pod address of the node's blocks, with the name of its link.
const POD_SOURCES: &str = "pod_sources";

#[derive(Clone, Copy)]
pub(super) struct Addresses {
    pub(super) has_fib: bool,
}

impl Addresses {
    pub(super) fn add_sets(self, table: &mut Table, network: &Network) {
        let own = network
            .own_addresses
            .iter()
            .chain(&network.service_addresses);
        let own = own.copied().chain([IpAddr::V6(Ipv6Addr::LOCALHOST)]);
        let loopback = bounds(subnet_of(Ipv4Addr::LOCALHOST.into(), 24));
        let own = merge_ranges(own.map(|ip| (ip, ip)).chain([loopback]).collect());
        for family in Family::BOTH {
            table.add_ranges(family.set(OWN_ADDRESSES), family, &own);
            if !self.has_fib {
                let pods = network.blocks.iter().flat_map(|block| {
                    let slots = Block::slots(&network.blocks).map(Slot);
                    slots.map(|slot| {
                        Element::AddressOnLink(block.address(slot), slot.link_name().into())
                    })
                });
                table.add_set(
                    family.set(POD_SOURCES),
                    SetType::AddressesOnLinks,
                    family,
                    pods,
                );
            }
        }
    }

    pub(super) fn to_host(self, rule: Rule, family: Family) -> Rule {
        if self.has_fib {
            rule.family(family).destination_type(AddressType::Local)
        } else {
            rule.in_set(&[Field::Destination(family)], family.set(OWN_ADDRESSES))
        }
    }

    pub(super) fn sent_by_host(self, family: Family) -> Rule {
        if self.has_fib {
            Rule::new().family(family).source_type(AddressType::Local)
        } else {
            Rule::new().in_set(&[Field::Source(family)], family.set(OWN_ADDRESSES))
        }
    }

    /// Returns rules that together match the packets which a pod sends under another address.
    pub(super) fn forged(self) -> Vec<Rule> {
        let from_pod = Rule::new().is(Field::InputLink, POD_LINKS);
        if self.has_fib {
            return vec![from_pod.fails_reverse_path()];
        }
        let is_forged = |family: Family| {
            let key = [Field::Source(family), Field::InputLink];
            from_pod.clone().not_in_set(&key, family.set(POD_SOURCES))
        };
        Family::BOTH.map(is_forged).into()
    }

    /// The same for the packets that the host takes in although they are not for it alone.
    pub(super) fn to_many(self) -> Vec<Rule> {
        if self.has_fib {
            let kinds = [
                AddressType::Broadcast,
                AddressType::Anycast,
                AddressType::Multicast,
            ];
            return kinds.map(|kind| Rule::new().destination_type(kind)).into();
        }
        let link_local = subnet_of(Ipv4Addr::new(169, 254, 0, 0).into(), 16);
        let to_other = |rule: Rule, family: Family| {
            rule.not_in_set(&[Field::Destination(family)], family.set(OWN_ADDRESSES))
        };
        // NodeLocal DNSCache has such an address, and the set has none of them.
        let routable = Rule::new().outside(Field::Destination(Family::V4), link_local);
        vec![
            to_other(routable, Family::V4),
            to_other(Rule::new(), Family::V6),
        ]
    }
}
