//! The architectures that meshd is released for.

use std::path::PathBuf;

use anyhow::Result;

use crate::{debian, tools};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// meshd's name for it, and then those of images, Debian, Rust, GCC and QEMU.
    pub name: &'static str,
    pub oci: (&'static str, Option<&'static str>),
    pub debian: &'static str,
    pub rust: &'static str,
    pub gcc: &'static str,
    pub qemu: &'static str,
    /// The oldest that has it: a newer nft writes sets that a host's older one cannot list.
    pub suite: &'static str,
}

#[rustfmt::skip]
pub const ARCHITECTURES: [Architecture; 4] = [
    Architecture { name: "amd64", oci: ("amd64", None), debian: "amd64", suite: "bookworm",
        rust: "x86_64-unknown-linux-gnu", gcc: "x86_64-linux-gnu", qemu: "x86_64" },
    Architecture { name: "arm64", oci: ("arm64", None), debian: "arm64", suite: "bookworm",
        rust: "aarch64-unknown-linux-gnu", gcc: "aarch64-linux-gnu", qemu: "aarch64" },
    Architecture { name: "armv7", oci: ("arm", Some("v7")), debian: "armhf", suite: "bookworm",
        rust: "armv7-unknown-linux-gnueabihf", gcc: "arm-linux-gnueabihf", qemu: "arm" },
    Architecture { name: "riscv64", oci: ("riscv64", None), debian: "riscv64", suite: "trixie",
        rust: "riscv64gc-unknown-linux-gnu", gcc: "riscv64-linux-gnu", qemu: "riscv64" },
];

impl Architecture {
    pub fn native() -> Self {
        ARCHITECTURES
            .into_iter()
            .find(|one| one.qemu == std::env::consts::ARCH)
            .unwrap_or(ARCHITECTURES[0])
    }

    /// A folder in the cache with these packages, and all that they need if `whole` is set.
    pub fn root(self, packages: &str, whole: bool) -> Result<PathBuf> {
        let name = format!("{}-{}-{}", self.name, self.suite, packages.replace(' ', "+"));
        tools::cached(&tools::cache_folder()?, &name, |directory| {
            debian::unpack(directory, self, packages, whole)
        })
    }
}
