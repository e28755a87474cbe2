//! `meshd ping`.

use std::path::Path;

use super::output::{Format, ask, path_cells, table};
use crate::api::Request;
use crate::model::{PathKind, PathStatus};

pub(super) fn run(node: &str, run_dir: &Path, format: Format) -> anyhow::Result<bool> {
    let paths: Vec<PathStatus> =
        ask(run_dir, &Request::Ping(node.trim().to_ascii_lowercase().as_str().into()))?;
    format.show(&paths, |paths| {
        let rows = paths.iter().enumerate().map(|(index, way)| {
            let ([path, endpoint, round_trip], works) =
                (path_cells(way), way.path < PathKind::Idle);
            [
                path,
                endpoint,
                round_trip,
                works.then(|| format!("{:.0}%", way.loss * 100.0)),
                (index == 0 && works).then(|| "yes".into()),
            ]
        });
        table(["PATH", "ENDPOINT", "ROUND TRIP", "LOSS", "IN USE"], rows)
    })?;
    Ok(paths.iter().any(|way| way.path < PathKind::Idle))
}
