//! `meshd-cni`, as a small program of its own.
#![cfg_attr(feature = "fuzz", no_main, allow(dead_code))]

fn main() -> std::process::ExitCode {
    meshd_cni::main()
}
