//! The kernel settings that a node needs, and what they were before.

use std::fs::{self, File};
use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Context;
use meshd_cni::block::LINK_PREFIX;

use super::Options;
use crate::model::{Attachment, Block, INTERFACE, Slot, is_underlay_link};

/// Lines of `name value`. It is in the run directory, because a reboot resets what it records.
const RECORD: &str = "sysctls";
const IPV6_FORWARDING: &str = "ipv6/conf/all/forwarding";

pub(super) struct Sysctls {
    /// `/proc/sys/net`, wherever it is mounted writable.
    root: PathBuf,
    record: PathBuf,
}

impl Sysctls {
    pub(super) fn new(options: &Options) -> Self {
        Self { root: options.sysctl_dir.clone(), record: options.run_dir.join(RECORD) }
    }

    fn is(&self, name: &str, value: &str) -> bool {
        fs::read_to_string(self.root.join(name)).is_ok_and(|old| old.trim() == value)
    }

    fn has_changed(&self, name: &str) -> bool {
        fs::read_to_string(&self.record).is_ok_and(|record| record.contains(name))
    }

    fn set(&self, name: &str, value: &str) -> anyhow::Result<()> {
        if self.is(name, value) {
            return Ok(());
        }
        let path = self.root.join(name);
        let write = || {
            let is_ours = name.contains(INTERFACE) || name.contains(LINK_PREFIX);
            if !is_ours && !self.has_changed(name) {
                let old = fs::read_to_string(&path)?;
                writeln!(
                    File::options().create(true).append(true).open(&self.record)?,
                    "{name} {}",
                    old.trim()
                )?;
            }
            fs::write(&path, value)
        };
        write().with_context(|| format!("cannot set {} to {value}", path.display()))
    }

    pub(super) fn apply(&self, blocks: &[Block], has_firewall: bool) -> anyhow::Result<()> {
        for block in blocks {
            let family = if block.cidr().is_ipv4() { "ipv4" } else { "ipv6" };
            // While the daemon is dead the interface has no carrier, and the host's steered
            // connections fall back to the underlay. Only the firewall keeps pods' packets from following.
            self.set(
                &format!("{family}/conf/{INTERFACE}/ignore_routes_with_linkdown"),
                if has_firewall { "1" } else { "0" },
            )?;
            if block.cidr().is_ipv4() { self.apply_ipv4() } else { self.apply_ipv6() }?;
        }
        Ok(())
    }

    fn apply_ipv4(&self) -> anyhow::Result<()> {
        self.set("ipv4/ip_forward", "1")?;
        // Flannel's pods take the whole block to be on their bridge, and would not find new pods.
        if self.is("ipv4/conf/cni0/proxy_arp", "0") {
            self.set("ipv4/conf/cni0/proxy_arp", "1")?;
        }
        // Replies from a steered node address arrive here, although its route points elsewhere.
        self.set(&format!("ipv4/conf/{INTERFACE}/rp_filter"), "2")
    }

    fn apply_ipv6(&self) -> anyhow::Result<()> {
        self.set(&format!("ipv6/conf/{INTERFACE}/disable_ipv6"), "0")?;
        if self.is(IPV6_FORWARDING, "1") && !self.has_changed(IPV6_FORWARDING) {
            return Ok(());
        }
        // A forwarding host ignores router advertisements, and would lose its default route.
        for link in fs::read_dir(self.root.join("ipv6/conf"))?.flatten() {
            let link = link.file_name().to_string_lossy().into_owned();
            let name = format!("ipv6/conf/{link}/accept_ra");
            if link != "default" && is_underlay_link(&link) && self.is(&name, "1") {
                self.set(&name, "2")?;
            }
        }
        self.set(IPV6_FORWARDING, "1")
    }

    /// Routing rules do not see packets for the node itself. IPv4's check of the way back does ask
    /// them, and a pod without IPv6 needs no link-local way in. A pod may be gone already.
    pub(super) fn guard_against(&self, pod: &Attachment) {
        let link = pod.slot.link_name();
        let _ = self.set(&format!("ipv4/conf/{link}/rp_filter"), "1");
        if pod.addresses.iter().all(IpAddr::is_ipv4) {
            let _ = self.set(&format!("ipv6/conf/{link}/disable_ipv6"), "1");
        }
    }

    /// Lets the host reach a pod's host port at 127.0.0.1. The pod may be gone already.
    pub(super) fn route_loopback_to(&self, slot: Slot) {
        let _ = self.set(&format!("ipv4/conf/{}/route_localnet", slot.link_name()), "1");
    }

    /// A link that has gone since took its settings with it.
    pub(super) fn restore(&self) -> anyhow::Result<()> {
        let record = fs::read_to_string(&self.record).unwrap_or_default();
        for (name, value) in record.lines().rev().filter_map(|line| line.split_once(' ')) {
            if self.root.join(name).exists() {
                self.set(name, value)?;
            }
        }
        Ok(())
    }
}
