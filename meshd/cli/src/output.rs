//! Prints results as text or JSON.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use anyhow::Context;
use clap::Args;
use serde::Serialize;

use meshd_core::model::{Finding, PathStatus};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
const NOTE: Style = AnsiColor::Yellow.on_default();

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long, env = "MESHD_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    pub json: bool,
}

impl Format {
    pub fn show<T: Serialize>(
        self,
        value: &T,
        describe: impl FnOnce(&T) -> anyhow::Result<String>,
    ) -> anyhow::Result<()> {
        print(&if self.json {
            serde_json::to_string_pretty(value)? + "\n"
        } else {
            describe(value)?
        })
    }
}

/// Prints to standard output, with colours only on a terminal. A reader such as `head` may close
/// the pipe early, which is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

/// Prints a line to standard error.
pub fn note(text: &str) {
    eprintln!("meshd: {}", plain(text));
}

/// Asks on standard error. The end of the input counts as a no.
pub fn agrees(question: &str) -> anyhow::Result<bool> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    if std::io::stdin().read_line(&mut answer)? == 0 {
        eprintln!();
    }
    Ok(matches!(
        answer.trim().to_ascii_lowercase().as_str(),
        "y" | "yes"
    ))
}

/// `outcome` says whether what a command has reported is good.
pub fn exit_code(outcome: anyhow::Result<bool>) -> ExitCode {
    match outcome.inspect_err(|error| note(&format!("{error:#}"))) {
        Ok(true) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

/// Replaces control characters, so that text from other nodes or objects cannot send escape
/// sequences to a terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn list(items: &[impl Display]) -> String {
    let texts: Vec<_> = items.iter().map(ToString::to_string).collect();
    if texts.is_empty() {
        "none".into()
    } else {
        texts.join(", ")
    }
}

/// Formats a table. A cell that is `None` is shown as a dash.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [Option<String>; N]>,
) -> anyhow::Result<String> {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    writeln!(table, "{}", headings.join("\t"))?;
    for row in rows {
        writeln!(
            table,
            "{}",
            row.map(|cell| cell.map_or("-".into(), |text| plain(&text)))
                .join("\t")
        )?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

/// Returns the table cells for a path: its kind, its relay or endpoint, and its round-trip time.
pub fn path_cells(path: &PathStatus) -> [Option<String>; 3] {
    let relay = path.relay.as_ref().map(|relay| format!("via {relay}"));
    [
        Some(path.path.to_string()),
        relay.or(path.endpoint.map(|endpoint| endpoint.to_string())),
        path.round_trip_ms.map(|time| format!("{time:.1} ms")),
    ]
}

pub fn labelled(notes: &[Finding], problems: &[Finding]) -> String {
    let mut text = String::new();
    for (label, style, all) in [("Note", NOTE, notes), ("Problem", BAD, problems)] {
        for problem in all {
            text += &format!(
                "\n{style}{label}:{style:#} {} [{}]\n  {}\n",
                plain(&problem.what),
                plain(&problem.reason),
                plain(&problem.fix)
            );
        }
    }
    text
}

/// Adds the last word to the findings. `pending` names the checks that have no result yet.
pub fn findings(notes: &[Finding], problems: &[Finding], pending: &[String]) -> String {
    let text = labelled(notes, problems);
    if !pending.is_empty() {
        format!("{text}\nStill checking {}.\n", plain(&pending.join("; ")))
    } else if problems.is_empty() {
        format!("{text}\n{GOOD}All is well.{GOOD:#}\n")
    } else {
        text
    }
}
