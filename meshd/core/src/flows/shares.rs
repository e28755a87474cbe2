//! Divides what connections use up, so that one pod cannot starve the rest.
//!
//! An owner may add a connection while it has fewer than are still free. So one has at most half,
//! and one that has few can always add more.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::model::{MASQUERADE_PORTS, Slot};

pub(super) const CONNECTION_LIMIT: usize = 128 * 1024;
/// An owner pays for each sweep of the table, after its first, with this many new connections.
const SWEEP_PRICE: usize = 1024;

/// Whose share a connection counts against. What others open to a pod does not use up its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    From(Slot),
    To(Slot),
    /// This has the kubelet's probes, and the clients that kube-proxy sends on.
    HostTo(Slot),
    Host,
    Others,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pool {
    Table,
    /// The source ports for one protocol and one destination.
    MasqueradePorts(u8, (IpAddr, u16)),
}

#[derive(Default)]
pub(super) struct Shares {
    /// Without an owner, the count is the pool's total.
    counts: BTreeMap<(Pool, Option<Owner>), usize>,
    added_since_sweep: BTreeMap<Owner, usize>,
}

impl Shares {
    pub(super) fn has_room(&self, pool: Pool, owner: Owner) -> bool {
        let count = |owner| self.counts.get(&(pool, owner)).copied().unwrap_or_default();
        let size = match pool {
            Pool::Table => CONNECTION_LIMIT,
            Pool::MasqueradePorts(..) => MASQUERADE_PORTS.len(),
        };
        count(Some(owner)) + count(None) < size
    }

    pub(super) fn add(&mut self, pools: impl Iterator<Item = Pool>, owner: Owner) {
        for key in pools.flat_map(|pool| [(pool, None), (pool, Some(owner))]) {
            *self.counts.entry(key).or_default() += 1;
        }
        self.added_since_sweep
            .entry(owner)
            .and_modify(|count| *count += 1);
    }

    pub(super) fn remove(&mut self, pools: impl Iterator<Item = Pool>, owner: Owner) {
        for key in pools.flat_map(|pool| [(pool, None), (pool, Some(owner))]) {
            match self.counts.get_mut(&key) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.counts.remove(&key)),
            }
        }
    }

    /// Says whether the table may be searched now for this owner's connections that are over.
    pub(super) fn start_sweep(&mut self, owner: Owner) -> bool {
        let added = self.added_since_sweep.entry(owner).or_insert(SWEEP_PRICE);
        let is_paid_for = *added >= SWEEP_PRICE;
        if is_paid_for {
            *added = 0;
        }
        is_paid_for
    }

    /// Makes each owner's next sweep free.
    pub(super) fn allow_sweeps(&mut self) {
        self.added_since_sweep.clear();
    }
}
