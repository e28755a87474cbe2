//! meshd's own files. A reader, or a power cut, finds either the old content or the new.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;

/// Does nothing if the file already has these bytes, which spares a board's SD card.
pub(crate) fn replace(path: &Path, bytes: &[u8], mode: u32) -> anyhow::Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let write = || {
        let directory = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(directory)?;
        // The name has no extension, so no runtime takes it for a network's configuration.
        let mut file = tempfile::NamedTempFile::with_prefix_in(".meshd-", directory)?;
        file.write_all(bytes)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        fs::File::open(directory)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// For a file that meshd can do without.
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Installs a program.
pub(crate) fn copy(source: &Path, target: &Path) -> anyhow::Result<()> {
    replace(
        target,
        &fs::read(source).with_context(|| format!("cannot read {}", source.display()))?,
        0o755,
    )
}

/// Removes a file or a whole folder, if it is there.
pub(crate) fn remove(path: &Path) -> anyhow::Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    let removed = if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.with_context(|| format!("cannot remove {}", path.display()))
}
