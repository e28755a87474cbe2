//! `cargo xtask test`.

use std::fs;
use std::process::Command;

use anyhow::Result;
use meshd_lab::architecture::{ARCHITECTURES, Architecture};
use meshd_lab::command::Run;
use meshd_lab::{debian, go, tools};

use crate::{compile, dist, previous_release, toolchain};

/// At most this many tests run at once, each with its own cluster. They spend most of their time
/// waiting, and the lab holds the next one back while the processors are busy.
const TEST_THREADS: &str = "8";

/// Runs a program as the user `nobody`. It may still read every file, because the workspace is
/// often in a home directory that is closed to other users.
const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups \
                         --inh-caps=+dac_read_search --ambient-caps=+dac_read_search";

/// Runs the unit tests, and then the end-to-end tests on the binaries that go into the image.
pub fn ordinary(filters: &[String]) -> Result<()> {
    tools::cache()?;
    let mut end_to_end = cargo_test(&["e2e", "scale"], filters);
    end_to_end
        .args(["--test-threads", TEST_THREADS])
        .envs(go::THRIFTY)
        .env("MESHD_LAB_BIN", compile::release()?)
        .env("MESHD_LAB_DYNAMIC", compile::development()?);
    let selected = cargo_test(&["e2e"], filters).arg("--list").text()?;
    if selected.lines().any(|name| name.contains("upgrade")) {
        end_to_end.env("MESHD_LAB_EARLIER", previous_release::programs()?);
    }

    // This is plain `cargo test`, which must pass for an ordinary user.
    let unit_tests = cargo_test(&[], filters)
        .env(runner_variable(Architecture::native()), AS_NOBODY)
        .show();
    let _ = fs::remove_dir_all(tools::workspace().join("target/lab/logs"));
    end_to_end.show().and(unit_tests)
}

/// Builds the release, runs the unit tests of each other architecture under qemu-user, and then
/// runs the tests that need the release.
pub fn platforms(filters: &[String]) -> Result<()> {
    debian::install("qemu-user-static")?;
    dist::build()?;
    let mut unit_tests = vec!["test", "--lib", "--bins"];
    // These include the standard library where that is built from source, and emulation is slow.
    unit_tests.push(r#"--config=profile.dev.package."*".opt-level=1"#);
    for package in toolchain::PRODUCT_PACKAGES {
        unit_tests.extend(["--package", package]);
    }
    for architecture in ARCHITECTURES {
        if architecture == Architecture::native() {
            continue;
        }
        let emulator = format!("qemu-{}-static", architecture.qemu);
        compile::for_architecture(architecture, &unit_tests)?
            .env(runner_variable(architecture), emulator)
            .arg("--")
            .args(filters)
            .show()?;
    }
    let binaries = dist::folder().join(Architecture::native().name);
    cargo_test(&["platforms"], filters)
        .args(["--test-threads", "2"])
        .env("MESHD_LAB_BIN", binaries)
        .show()
}

/// Without `targets`, cargo runs its default ones. Further arguments go to the test programs.
fn cargo_test(targets: &[&str], filters: &[String]) -> Command {
    let mut cargo = toolchain::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]);
    for target in targets {
        cargo.args(["--test", target]);
    }
    cargo.arg("--").args(filters);
    cargo
}

/// Returns the name of the variable that makes cargo start test programs through another program.
fn runner_variable(architecture: Architecture) -> String {
    let target = architecture.rust.replace('-', "_").to_uppercase();
    format!("CARGO_TARGET_{target}_RUNNER")
}
