//! `meshd-cni`, as a small program of its own.
#![cfg_attr(feature = "fuzz", no_main, allow(dead_code))]

#[cfg(feature = "fuzz")]
use meshd_cni as _;

fn main() -> std::process::ExitCode {
    meshd_cni::main()
}
