//! Chooses the node that a command runs on, and prints its answer.
//!
//! The node's own `meshd` words the answer, so a plugin of one release serves a cluster of another.

use std::thread;

use anyhow::Context;
use serde_json::{Map, Value, json};

use crate::daemons::{Answer, Daemon, Daemons};
use crate::explain::Arguments;
use crate::output::{Format, labelled, note, plain, print};

/// Unless it is given names, `doctor` checks this many nodes.
const DOCTOR_LIMIT: usize = 8;

/// A node's name, and what `doctor` says of it.
type Report = (String, Answer);

fn run(
    daemon: &Daemon<'_>,
    command: &str,
    format: Format,
    operands: &[&str],
) -> anyhow::Result<Answer> {
    let json = format.json.then_some("--json");
    let words = [command].into_iter().chain(json).chain(["--"]);
    daemon.run(&Vec::from_iter(words.chain(operands.iter().copied())))
}

fn show(answer: &Answer) -> anyhow::Result<bool> {
    for line in answer.text.lines() {
        print(&(plain(line) + "\n"))?;
    }
    if !answer.complaint.is_empty() {
        note(&answer.complaint);
    }
    Ok(answer.is_good)
}

pub(super) fn status(daemons: &Daemons<'_>, node: &str, format: Format) -> anyhow::Result<bool> {
    show(&run(daemons.on(node)?, "status", format, &[])?)
}

pub(super) fn ping(
    daemons: &Daemons<'_>,
    from: Option<&str>,
    to: &str,
    format: Format,
) -> anyhow::Result<bool> {
    let to = &daemons.on(to)?.node;
    let other = || daemons.all().iter().find(|one| one.node != *to);
    let from = match from {
        Some(node) => daemons.on(node)?,
        None => other().context("the cluster has no other node to start from")?,
    };
    note(&format!("from {} to {to}", from.node));
    show(&run(from, "ping", format, &[to])?)
}

/// Any daemon knows the client's node, and that node knows best what becomes of the connection.
pub(super) fn explain(daemons: &Daemons<'_>, arguments: &Arguments) -> anyhow::Result<bool> {
    let ask = |daemon: &Daemon<'_>, format| {
        run(daemon, "explain", format, &[&arguments.from, &arguments.to])
    };
    let (first, answer) =
        daemons.ask_any(|daemon| Ok((daemon.node.clone(), ask(daemon, Format { json: true })?)))?;
    let Ok(explanation) = serde_json::from_str::<Value>(&answer.text) else {
        return show(&answer);
    };
    let is_down = |node: &&str| explanation["nodes"][node] == false;
    let clients = explanation["from"]["node"]
        .as_str()
        .filter(|node| !is_down(node));
    let ask_on = |node| ask(daemons.on(node)?, arguments.format);
    let answer = ask_on(clients.unwrap_or(&first)).or_else(|error| {
        note(&format!("{error:#}; this is how {first} sees it"));
        ask_on(&first)
    });
    show(&answer?)
}

pub(super) fn doctor(
    daemons: &Daemons<'_>,
    nodes: &[String],
    format: Format,
) -> anyhow::Result<bool> {
    let (nodes, silent) = match nodes {
        [] => choose_nodes(daemons)?,
        _ => (nodes.to_vec(), Vec::new()),
    };
    let check = |node| run(daemons.on(node)?, "doctor", format, &[]);
    let answers: Vec<_> = thread::scope(|scope| {
        let checks = Vec::from_iter(nodes.iter().map(|node| scope.spawn(move || check(node))));
        checks
            .into_iter()
            .filter_map(|one| one.join().ok())
            .collect()
    });
    let answers = answers.into_iter().map(|answer| {
        answer.unwrap_or_else(|error| Answer {
            text: String::new(),
            complaint: format!("{error:#}. Run `sudo /opt/cni/bin/meshd doctor` on that node."),
            is_good: false,
        })
    });
    let mut is_good = true;
    let mut reports = Map::new();
    for (node, answer) in nodes.into_iter().zip(answers).chain(silent) {
        is_good &= answer.is_good;
        if format.json {
            let report = serde_json::from_str(&answer.text);
            let failure = || json!({ "error": answer.complaint });
            reports.insert(node, report.unwrap_or_else(|_| failure()));
        } else {
            print(&format!("== {} ==\n", plain(&node)))?;
            show(&answer)?;
            print("\n")?;
        }
    }
    format.show(&reports, |_| Ok(String::new()))?;
    Ok(is_good)
}

/// Returns the nodes to check, and what is known of those that do not answer.
fn choose_nodes(daemons: &Daemons<'_>) -> anyhow::Result<(Vec<String>, Vec<Report>)> {
    let (mut nodes, silent): (Vec<_>, Vec<_>) = daemons
        .overview()?
        .into_iter()
        .partition(|node| node.answered);
    nodes.sort_by_key(|node| (node.problems.is_empty(), !node.relay));
    if nodes.len() > DOCTOR_LIMIT {
        note(&format!(
            "checking {DOCTOR_LIMIT} of {} nodes; name any other to check it",
            nodes.len()
        ));
    }
    let silent = silent.into_iter().map(|node| {
        let answer = Answer {
            text: anstream::adapter::strip_str(&labelled(&[], &node.problems)).to_string(),
            complaint: format!("{} does not answer, and was not checked", node.name),
            is_good: false,
        };
        (node.name.to_string(), answer)
    });
    let names = nodes
        .iter()
        .take(DOCTOR_LIMIT)
        .map(|node| node.name.to_string());
    Ok((names.collect(), silent.collect()))
}
