//! Which parts of netfilter this kernel lacks. Each is tried, because a module may be built in,
//! loadable or absent, and trying loads it.

use std::io;

use super::program::run;
use super::{conntrack, nft};

/// Something that a kernel can be built without.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) modules: &'static str,
    pub(crate) options: &'static str,
}

const NF_TABLES: Part =
    Part { modules: "nf_tables", options: "CONFIG_NF_TABLES, CONFIG_NF_TABLES_INET" };
const CONNTRACK_NETLINK: Part =
    Part { modules: "nf_conntrack_netlink", options: "CONFIG_NF_CT_NETLINK" };
/// Each with the content of a chain that needs it.
const EXPRESSIONS: [(Part, &str); 4] = [
    (
        Part { modules: "nft_ct", options: "CONFIG_NFT_CT, CONFIG_NF_CONNTRACK_MARK" },
        "ct state new ct mark set 1;",
    ),
    (
        Part { modules: "nft_chain_nat nft_nat", options: "CONFIG_NFT_NAT" },
        "type nat hook output priority 0; dnat ip to 192.0.2.1;",
    ),
    (
        Part { modules: "nft_masq", options: "CONFIG_NFT_MASQ" },
        "type nat hook postrouting priority 0; masquerade;",
    ),
    (
        Part { modules: "nft_fib_inet", options: "CONFIG_NFT_FIB_INET" },
        "type filter hook prerouting priority 0; fib saddr . iif oif missing;",
    ),
];

impl Part {
    /// The modules of them all, and how to get them.
    pub(crate) fn describe(parts: &[Self]) -> (String, String) {
        let (modules, options): (Vec<_>, Vec<_>) =
            parts.iter().map(|part| (part.modules, part.options)).unzip();
        let (modules, options) = (modules.join(" "), options.join(", "));
        let cure = format!(
            "Run `modprobe -a {modules}`. If that fails, install your board's extra kernel modules, or a kernel with {options}."
        );
        (modules, cure)
    }
}

/// What keeps meshd's table from working here. Without the nft program, only some parts are tried.
pub(crate) async fn lacks_for_firewall() -> Vec<Part> {
    if is_unsupported(nft::generation()) {
        return vec![NF_TABLES];
    }
    let mut missing =
        Vec::from_iter(is_unsupported(conntrack::ping()).then_some(CONNTRACK_NETLINK));
    // A daemon that restarts is in a hurry, and its table is proof enough.
    if nft::rule_count().is_ok_and(|count| count > 0)
        || !refuses(&EXPRESSIONS.map(|(_, chain)| chain)).await
    {
        return missing;
    }
    if refuses(&["type filter hook input priority 0;"]).await {
        return vec![NF_TABLES];
    }
    for (part, chain) in EXPRESSIONS {
        missing.extend(refuses(&[chain]).await.then_some(part));
    }
    missing
}

/// Of netfilter's netlink, or of one of its subsystems.
fn is_unsupported<T>(answer: io::Result<T>) -> bool {
    let errno = answer.err().and_then(|error| error.raw_os_error());
    matches!(errno, Some(libc::EPROTONOSUPPORT | libc::EINVAL | libc::EOPNOTSUPP))
}

/// Any other failure, such as a lack of memory, says nothing about the kernel's parts.
async fn refuses(chains: &[&str]) -> bool {
    let chains = chains.iter().zip(0..).map(|(chain, n)| format!("chain c{n} {{ {chain} }};"));
    let table = format!("table inet meshd-trial {{ {} }}", chains.collect::<String>());
    run("nft", &["--check", "-f", "-"], &table).await.is_err_and(|error| {
        let complaint = error.to_string();
        ["No such file or directory", "not supported"].iter().any(|words| complaint.contains(words))
    })
}
