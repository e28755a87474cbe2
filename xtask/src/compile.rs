//! Builds the binaries that users get.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use meshd_lab::architecture::Architecture;
use meshd_lab::command::{Run, shell};
use meshd_lab::{debian, tools};

const STATIC: &str = "-C target-feature=+crt-static";
/// The plugin reads no network and prints no backtrace, so it can do without what serves those.
const SMALL: &str =
    "-C relocation-model=static -C force-unwind-tables=no -C link-arg=-Wl,--no-eh-frame-hdr";

pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // Build scripts watch these, so inheriting them from `cargo run` would rebuild their crates.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    cargo.current_dir(tools::workspace());
    cargo
}

/// Static, because the plugin is copied to hosts with any C library.
pub fn for_architecture(architecture: Architecture, arguments: &[&str]) -> Result<Command> {
    let (Architecture { rust, gcc, debian: port, .. }, mut cargo) = (architecture, cargo());
    cargo.args(arguments).args(["--locked", "--target", rust, "--target-dir"]);
    cargo.arg(tools::workspace().join("target")).env("RUSTFLAGS", STATIC);
    if architecture == Architecture::native() {
        return Ok(cargo);
    }
    debian::install(&format!("gcc-{} libc6-dev-{port}-cross", gcc.replace('_', "-")))?;
    let variable = rust.replace('-', "_");
    cargo
        .env(format!("CARGO_TARGET_{}_LINKER", variable.to_uppercase()), format!("{gcc}-gcc"))
        .env(format!("CC_{variable}"), format!("{gcc}-gcc"));
    let library =
        Command::new("rustc").args(["--print", "target-libdir", "--target", rust]).text()?;
    if !Path::new(&library).exists()
        && Command::new("rustup").args(["target", "add", rust]).text().is_err()
    {
        cargo
            .arg("-Zbuild-std=std,panic_abort")
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", library_source()?);
    }
    Ok(cargo)
}

/// Where rustup can fetch no target, the standard library is built from conda-forge's copy of its source.
fn library_source() -> Result<PathBuf> {
    let about = Command::new("rustc").arg("--version").text()?;
    let version = about.split(' ').nth(1).context("rustc names no version")?;
    let folder = tools::cached(
        &tools::cache_folder()?,
        &format!("rust-src-{version}"),
        |folder| {
            let fetch = format!(
                "micromamba create -y -p $PWD/env -c conda-forge --no-deps --always-copy rust-src={version}"
            );
            shell(&fetch)
                .current_dir(folder)
                .text()
                .map(drop)
                .context("rustup cannot add the target, and micromamba cannot fetch rust-src")
        },
    )?;
    Ok(folder.join("env/lib/rustlib/src/rust/library"))
}

/// Returns the folder that holds the binaries.
pub fn build(architecture: Architecture) -> Result<PathBuf> {
    for_architecture(architecture, &["build", "--release", "-p", "meshd"])?.show()?;
    let mut plugin = for_architecture(
        architecture,
        &["rustc", "--profile", "plugin", "-p", "meshd-cni", "--bin", "meshd-cni"],
    )?;
    plugin.env("RUSTFLAGS", format!("{STATIC} {SMALL}")).arg("--");
    // The C library is largest here, and only here is the linker LLD.
    if architecture.name == "amd64" {
        plugin.arg("-Clink-arg=-Wl,--icf=all,-O2,-T,cni-plugin/no-unwinding.ld");
    }
    plugin.show()?;
    let folder = tools::workspace().join("target").join(architecture.rust);
    // A lab that is up may be running the old file.
    let _ = std::fs::remove_file(folder.join("release/meshd-cni"));
    std::fs::copy(folder.join("plugin/meshd-cni"), folder.join("release/meshd-cni"))?;
    Ok(folder.join("release"))
}

/// For this machine. The lab in this process then uses them.
pub fn release() -> Result<PathBuf> {
    build(Architecture::native()).inspect(|binaries| tools::use_product(binaries))
}
