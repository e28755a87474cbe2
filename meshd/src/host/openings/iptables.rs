//! Openings in the `filter` table of either iptables backend. They are written by iptables itself,
//! because Docker's and ufw's iptables refuses a table that holds a rule it cannot read.

use super::{Chain, Edit, Effect, Hook, Opening, Rule, edits};
use crate::host::iptables::{Iptables, TAG, link_pattern};

pub(super) async fn keep(iptables: Iptables, wanted: &[Opening]) -> anyhow::Result<()> {
    let table = read(&iptables.save(&["-t", "filter"]).await?);
    let commands: String = edits(&table, wanted).map(|edit| commands(&edit)).collect();
    iptables.change("filter", &commands).await
}

fn read(saved: &str) -> Vec<Chain> {
    let mut chains: Vec<Chain> = Vec::new();
    for line in saved.lines() {
        if let Some((name, rest)) = line.strip_prefix(':').and_then(|line| line.split_once(' ')) {
            let hook = Hook::named(name).filter(|_| !rest.starts_with('-'));
            chains.push(Chain {
                name: name.into(),
                hook,
                drops_by_default: rest.starts_with("DROP"),
                rules: Vec::new(),
            });
        } else if let Some((name, text)) =
            line.strip_prefix("-A ").and_then(|line| line.split_once(' '))
            && let Some(chain) = chains.iter_mut().find(|chain| chain.name == name)
        {
            chain.rules.push(Rule { handle: text.into(), effect: effect(text) });
        }
    }
    chains
}

fn effect(text: &str) -> Effect {
    let mut words = shlex::split(text).unwrap_or_default();
    if let Some(at) = words.windows(4).position(|four| four[..3] == ["-m", "comment", "--comment"])
        && let Some(comment) =
            words.drain(at..at + 4).next_back().filter(|comment| comment.starts_with(TAG))
    {
        return Effect::Ours(comment);
    }
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["-j", "DROP" | "REJECT", ..] => Effect::Refuse,
        ["-j", "ACCEPT" | "RETURN"] => Effect::Leave,
        ["-j" | "-g", target] => Effect::Jump((*target).into()),
        [.., "-j", "RETURN"] => Effect::MayReturn,
        _ => Effect::Other,
    }
}

fn commands(Edit { chain: Chain { name, .. }, remove, add, before }: &Edit<'_>) -> String {
    let removals = remove.iter().map(|rule| format!("-D {name} {}\n", rule.handle));
    let additions = add.iter().zip(1..).map(|(opening, turn)| {
        let mut line =
            before.map_or(format!("-A {name}"), |(above, _)| format!("-I {name} {}", above + turn));
        if let Some((link, inward)) = &opening.link {
            line += &format!(" {} {}", if *inward { "-i" } else { "-o" }, link_pattern(link));
        }
        // iptables before 1.8.8 cannot read what later ones write for a plain `--dport`.
        if let Some((protocol, ports)) = opening.port_list() {
            let end = if opening.hook == Hook::Output { "sports" } else { "dports" };
            line += &format!(" -p {protocol} -m multiport --{end} {ports}");
        }
        format!("{line} -m comment --comment \"{}\" -j ACCEPT\n", opening.comment())
    });
    removals.chain(additions).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(saved: &str) -> String {
        let wanted =
            [Opening { hook: Hook::Forward, link: Some(("mpod*".into(), true)), ports: None }];
        edits(&read(saved), &wanted).map(|edit| commands(&edit)).collect()
    }

    #[test]
    fn rules_go_last_before_the_refusal_and_only_where_there_is_one() {
        let ours = r#"-i mpod+ -m comment --comment "meshd: from mpod*" -j ACCEPT"#;
        let user = "-A FORWARD -s 192.0.2.1/32 -j DROP";
        let indirect = ":FORWARD ACCEPT\n:last -\n-A FORWARD -j last\n-A last -m comment --comment \"no more\" -j REJECT";
        for (saved, expected) in [
            (format!(":FORWARD ACCEPT\n{user}"), String::new()),
            (format!(":FORWARD DROP\n{user}"), format!("-A FORWARD {ours}\n")),
            (format!(":FORWARD DROP\n-A FORWARD {ours}\n{user}"), String::new()),
            (format!(":FORWARD ACCEPT\n-A FORWARD {ours}"), format!("-D FORWARD {ours}\n")),
            (
                format!(":FORWARD ACCEPT\n{user}\n-A FORWARD -j DROP\n-A FORWARD {ours}"),
                format!("-D FORWARD {ours}\n-I FORWARD 2 {ours}\n"),
            ),
            (
                indirect.replace("-A last", "-A last -s 192.0.2.1/32 -j RETURN\n-A last"),
                String::new(),
            ),
            (indirect.into(), format!("-I FORWARD 1 {ours}\n")),
        ] {
            assert_eq!(script(&saved), expected, "{saved}");
        }
    }
}
