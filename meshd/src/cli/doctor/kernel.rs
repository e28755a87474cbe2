//! What meshd needs of the kernel.

use std::fs::File;
use std::io::ErrorKind;

use super::{Report, scratch};
use crate::host;
use crate::host::kernel::{self, Part};

const TUN: Part = Part { modules: "tun", options: "CONFIG_TUN" };
const VETH: Part = Part { modules: "veth", options: "CONFIG_VETH" };

pub(super) async fn check(has_nft: bool, report: &mut Report) {
    let mut missing = kernel::lacks_for_firewall().await;
    if missing.is_empty() && !has_nft {
        report.skip("netfilter: this host has no nft program; meshd's image has its own");
    }
    match File::options().read(true).write(true).open("/dev/net/tun") {
        Ok(_) => {}
        Err(error) if error.kind() == ErrorKind::PermissionDenied => report.problem(
            "TunDenied",
            "/dev/net/tun cannot be opened here.",
            "If this node is itself a container, give it that device. Under crun, install meshd with `privileged: true`.",
        ),
        Err(_) => missing.push(TUN),
    }
    // Inside meshd's own pod no namespace can be made, but there the daemon has shown that links can.
    if let Ok(Err(_)) = scratch::namespace().and_then(|namespace| scratch::within(&namespace, veth))
    {
        missing.push(VETH);
    }
    if !missing.is_empty() {
        let (modules, cure) = Part::describe(&missing);
        report.problem("KernelLacksModule", format!("This kernel lacks {modules}."), cure);
    }
}

fn veth() -> anyhow::Result<()> {
    crate::cli::block_on(async {
        Ok(host::netlink()?
            .link()
            .add(rtnetlink::LinkVeth::new("a", "b").build())
            .execute()
            .await?)
    })
}
