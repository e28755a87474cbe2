//! The CNI verbs for a pod's interface.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use netlink_packet_route::route::RouteAttribute;
use nix::net::if_::if_nametoindex;

use crate::client::Daemon;
use crate::error::{Error, Step};
use crate::link::Links;
use crate::protocol::{Added, Config};
use crate::records::{Records, is_live};
use crate::sandbox::Sandbox;
use crate::{environment, lease, offloads};
use meshd_core::model::Block;
use meshd_core::model::HOST_MAC;
use meshd_core::model::{Attachment, AttachmentId};
use meshd_core::model::{PluginReply, PluginRequest, USERSPACE_FILE};

pub(crate) fn add(config: &Config) -> Result<Added, Error> {
    let start = Instant::now();
    let capabilities = config.capabilities()?;
    let id = environment::attachment_id()?;
    let blocks = config.blocks()?;
    let mtu = config.mtu()?;
    let run_dir = config.run_dir()?;
    let sandbox = Sandbox::open(environment::netns()?)?;
    let mut inside = sandbox.within(|| match if_nametoindex(id.ifname.as_str()) {
        Ok(_) => Err(Error::Exists(id.ifname.clone())),
        Err(_) => Links::open(),
    })?;
    let reserved = ask_daemon(
        &run_dir,
        &PluginRequest::Prepare {
            blocks: blocks.clone(),
        },
    )
    .map_err(Error::TryAgain)?;
    let mut host = Links::open()?;
    let (slot, ifindex) = lease::take(&run_dir, &blocks, &reserved, |slot| {
        host.add_pair(slot, &id.ifname, sandbox.fd(), mtu)
    })?;
    let addresses = blocks.iter().map(|block| block.address(slot)).collect();
    let attachment = Attachment {
        id: id.clone(),
        slot,
        ifindex,
        addresses,
        pod: environment::pod(),
        uid: environment::argument("K8S_POD_UID"),
        host_ports: capabilities.host_ports,
    };

    let records = Records::new(&run_dir);
    let mut finish = || {
        records.save(&attachment).step("record the pod")?;
        // The pod gets no address or route until its rules are in force.
        let request = PluginRequest::Attach {
            blocks: blocks.clone(),
            attachment: attachment.clone(),
            spent: start.elapsed(),
        };
        ask_daemon(&run_dir, &request).map_err(Error::TryAgain)?;
        let index =
            sandbox.within(|| if_nametoindex(id.ifname.as_str()).step("find the new link"))?;
        host.limit(ifindex, capabilities.ingress_rate)?;
        inside.limit(index, capabilities.egress_rate)?;
        let is_userspace = is_userspace(&run_dir);
        if is_userspace {
            sandbox.within(|| {
                offloads::segment_all_but_tcp(&id.ifname).step("set the link's offloads")
            })?;
        }
        if blocks.iter().any(|block| block.cidr().is_ipv6()) {
            // Docker turns IPv6 off in a new sandbox. If this fails and matters, adding the address
            // fails too.
            let setting = format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", id.ifname);
            let _ = sandbox.within(|| Ok(fs::write(setting, "0")))?;
        }
        inside.set_up(index)?;
        for block in &blocks {
            let address = block.address(slot);
            let gateway = block.overlay();
            inside.add_address(index, address)?;
            inside.add_neighbour(index, gateway, HOST_MAC)?;
            inside.add_default_route(index, gateway)?;
            // Without this, the kernel refuses any other route by way of the gateway.
            inside
                .add_link_route(index, gateway, None)
                .step("route to the gateway")?;
            if is_userspace {
                continue;
            }
            host.add_neighbour(ifindex, address, slot.pod_mac())?;
            host.add_link_route(ifindex, address, Some(gateway))
                .step("route to the pod")?;
        }
        host.await_carrier(ifindex)
    };
    if let Err(error) = finish() {
        // The first failure is the one to report, and the runtime's DEL repeats this.
        let _ = host.delete(ifindex);
        let _ = records.retire(&attachment);
        return Err(error);
    }
    Ok(Added {
        interfaces: vec![
            (slot.link_name(), HOST_MAC, PathBuf::new()),
            (id.ifname, slot.pod_mac(), sandbox.path),
        ],
        addresses: (blocks.iter())
            .map(|block| (block.address(slot).into(), Some(block.overlay())))
            .collect(),
    })
}

pub(crate) fn del(config: &Config) -> Result<(), Error> {
    release(&config.run_dir()?, &environment::attachment_id()?)
}

/// Deletes the pod's link. This needs neither the pod's namespace nor the daemon, which learns of
/// it from the kernel.
fn release(run_dir: &Path, id: &AttachmentId) -> Result<(), Error> {
    let records = Records::new(run_dir);
    let Some(attachment) = records.load(id) else {
        return Ok(());
    };
    if is_live(&attachment) {
        Links::open()?.delete(attachment.ifindex)?;
    }
    records.retire(&attachment).step("retire the pod's record")
}

pub(crate) fn check(config: &Config) -> Result<(), Error> {
    let id = environment::attachment_id()?;
    let reported = config.previous_addresses()?;
    let sandbox = Sandbox::open(environment::netns()?)?;
    let require = |fact: bool, fault: String| {
        if fact {
            Ok(())
        } else {
            Err(Error::Drifted(fault))
        }
    };
    let attachment = Records::new(&config.run_dir()?).load(&id).filter(is_live);
    let attachment = attachment.ok_or_else(|| Error::Drifted("its link is gone".into()))?;
    let (mut inside, index) = sandbox.within(|| {
        let gone = |_| Error::Drifted(format!("{} is gone", id.ifname));
        Ok((
            Links::open()?,
            if_nametoindex(id.ifname.as_str()).map_err(gone)?,
        ))
    })?;
    let mut host = Links::open()?;
    let assigned = inside.addresses(index)?;
    for block in config.blocks()? {
        let address = block.address(attachment.slot);
        require(
            reported.contains(&address.into()),
            format!("prevResult lacks {address}"),
        )?;
        require(
            assigned.contains(&address),
            format!("{} lacks {address}", id.ifname),
        )?;
        let out = inside.has_route(index, RouteAttribute::Gateway(block.overlay().into()))?;
        require(out, "its default route is gone".into())?;
        let back = host.has_route(
            attachment.ifindex,
            RouteAttribute::Destination(address.into()),
        )?;
        require(
            back || is_userspace(&config.run_dir()?),
            format!("the host has no route to {address}"),
        )?;
    }
    Ok(())
}

pub(crate) fn status(config: &Config) -> Result<(), Error> {
    let blocks: Vec<Block> = config.blocks()?;
    let run_dir = config.run_dir()?;
    let Err(message) = ask_daemon(&run_dir, &PluginRequest::Ready { blocks }) else {
        return Ok(());
    };
    // The daemon carries all traffic between nodes, so running pods suffer with it.
    if Records::new(&run_dir).all().iter().any(is_live) {
        Err(Error::Degraded(message))
    } else {
        Err(Error::Unavailable(message))
    }
}

/// Continues after a failure, so that one link that cannot be deleted does not keep other addresses
/// in use.
pub(crate) fn gc(config: &Config) -> Result<(), Error> {
    let run_dir = config.run_dir()?;
    let valid = config.valid_attachments()?;
    let mut outcome = Ok(());
    for attachment in Records::new(&run_dir).all() {
        if !valid.contains(&attachment.id) {
            outcome = outcome.and(release(&run_dir, &attachment.id));
        }
    }
    outcome
}

fn is_userspace(run_dir: &Path) -> bool {
    run_dir.join(USERSPACE_FILE).exists()
}

fn ask_daemon(run_dir: &Path, request: &PluginRequest) -> PluginReply {
    Daemon::connect(run_dir)
        .and_then(|daemon| daemon.ask(request))
        .map_err(|error| {
            format!(
                "the meshd daemon on this node does not answer ({error}); \
                 look at `kubectl -n meshd-system get pods -o wide`"
            )
        })?
}
