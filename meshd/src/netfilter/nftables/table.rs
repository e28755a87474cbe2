//! The content of one table, as a plain value.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use meshd_core::model::{AddressRange, Protocol};

use super::expression::Expression;
use super::field::Family;
use super::rule::Rule;
use super::set::{Declaration, Element, Set, SetType};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TableId {
    /// One of the kernel's `NFPROTO_` constants.
    pub(crate) family: u8,
    pub(crate) name: String,
}

impl TableId {
    /// Names a table for both IP families.
    pub(crate) fn inet(name: &str) -> Self {
        Self {
            family: libc::NFPROTO_INET as u8,
            name: name.into(),
        }
    }

    /// Returns `nft`'s word for the family, if the table is for IP packets.
    pub(crate) fn ip_family(&self) -> Option<&'static str> {
        match self.family.into() {
            libc::NFPROTO_INET => Some("inet"),
            libc::NFPROTO_IPV4 => Some("ip"),
            libc::NFPROTO_IPV6 => Some("ip6"),
            _ => None,
        }
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.ip_family().unwrap_or("other"), self.name)
    }
}

/// Names come from meshd's own words and numbers, never from the cluster.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Table {
    pub(super) chains: BTreeMap<String, Chain>,
    pub(super) sets: BTreeMap<String, Set>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Chain {
    pub(super) base: Option<BaseChain>,
    rules: Vec<Rule>,
    /// After its rules, the chain DNATs to one of these at random. As rules, the endpoints of a
    /// large cluster would take many megabytes.
    targets: Option<(Protocol, Arc<[SocketAddr]>)>,
}

/// Where the kernel calls a chain from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BaseChain {
    pub(crate) kind: ChainType,
    pub(crate) hook: Hook,
    pub(crate) priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChainType {
    Filter,
    Nat,
    /// A packet whose mark changes in this chain is routed again.
    Route,
}

/// The order is that of the kernel's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl ChainType {
    pub(super) const ALL: [Self; 3] = [Self::Filter, Self::Nat, Self::Route];

    pub(super) fn name(self) -> &'static std::ffi::CStr {
        match self {
            Self::Filter => c"filter",
            Self::Nat => c"nat",
            Self::Route => c"route",
        }
    }
}

impl Hook {
    pub(super) const ALL: [Self; 5] = [
        Self::Prerouting,
        Self::Input,
        Self::Forward,
        Self::Output,
        Self::Postrouting,
    ];
}

impl Chain {
    pub(crate) fn add(&mut self, rule: Rule) -> &mut Self {
        self.rules.push(rule);
        self
    }

    pub(crate) fn add_first(&mut self, rule: Rule) {
        self.rules.insert(0, rule);
    }

    /// Makes this a chain that runs `rules`, and then shares connections among the targets.
    pub(crate) fn balance(
        &mut self,
        rules: Vec<Rule>,
        protocol: Protocol,
        targets: Arc<[SocketAddr]>,
    ) {
        self.rules = rules;
        self.targets = Some((protocol, targets));
    }

    pub(super) fn for_each_rule(&self, mut visit: impl FnMut(&Rule)) {
        self.rules.iter().for_each(&mut visit);
        if let Some((protocol, targets)) = &self.targets {
            for (rule, target) in Rule::shares(Rule::new().transport(*protocol), targets) {
                visit(&rule.dnat(target));
            }
        }
    }
}

impl Table {
    pub(crate) fn leave_out_logs(&mut self) {
        self.leave_out(|one| matches!(one, Expression::Log { .. }));
    }

    pub(crate) fn leave_out_counters(&mut self) {
        self.leave_out(|one| *one == Expression::Counter);
    }

    fn leave_out(&mut self, is_unwanted: fn(&Expression) -> bool) {
        let rules = self.chains.values_mut().flat_map(|chain| &mut chain.rules);
        rules.for_each(|rule| rule.leave_out(is_unwanted));
    }

    pub(crate) fn has_chain(&self, name: &str) -> bool {
        self.chains.contains_key(name)
    }

    pub(crate) fn chain(&mut self, name: &str) -> &mut Chain {
        self.chains.entry(name.into()).or_default()
    }

    pub(crate) fn base_chain(
        &mut self,
        name: &str,
        kind: ChainType,
        hook: Hook,
        priority: i32,
    ) -> &mut Chain {
        let chain = self.chain(name);
        chain.base = Some(BaseChain {
            kind,
            hook,
            priority,
        });
        chain
    }

    /// Adds a set with those of the elements that are in its family.
    pub(crate) fn add_set(
        &mut self,
        name: String,
        kind: SetType,
        family: Family,
        elements: impl IntoIterator<Item = Element>,
    ) {
        let elements = elements
            .into_iter()
            .filter(|element| family.has(element.first_address()));
        let mut elements: Vec<_> = elements.collect();
        if !elements.is_sorted_by(|a, b| a < b) {
            elements.sort();
            elements.dedup();
        }
        elements.shrink_to_fit();
        self.sets.insert(
            name,
            Set {
                declaration: Declaration::new(kind, family),
                elements,
            },
        );
    }

    pub(crate) fn add_ranges(&mut self, name: String, family: Family, ranges: &[AddressRange]) {
        let elements = ranges
            .iter()
            .map(|&(first, last)| Element::Range(first, last));
        self.add_set(name, SetType::Ranges, family, elements);
    }
}
