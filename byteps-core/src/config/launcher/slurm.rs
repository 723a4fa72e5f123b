//! Slurm's lists of nodes, such as `gpu[007-010,12],login`.

/// Returns the first node of a list, or `None` if the list is malformed.
pub(crate) fn first_host(list: &str) -> Option<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    let mut host = String::new();
    let mut rest = list.trim();
    loop {
        let (plain, after) = rest.split_at(rest.find(|c| !is_plain(c)).unwrap_or(rest.len()));
        host += plain;
        let Some(ranges) = after.strip_prefix('[') else {
            return (!host.is_empty() && (after.is_empty() || after.starts_with([',', ' '])))
                .then_some(host);
        };
        let (ranges, after) = ranges.split_once(']')?;
        let first = ranges.split([',', '-']).next()?;
        if first.is_empty() || !first.chars().all(|c| c.is_ascii_alphanumeric()) {
            return None;
        }
        host += first;
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_keeps_its_zeros_and_every_bracket_counts() {
        for (list, want) in [
            ("node1", "node1"),
            ("a-1.example,b", "a-1.example"),
            ("gpu[007-010,12],login", "gpu007"),
            ("gpu[12,3-4]", "gpu12"),
            ("rack[1-2]-n[08-16]-ib,x[1-2]", "rack1-n08-ib"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(want));
        }
        for list in ["", ",a", "n[", "n[]", "n[-3]", "n]1", "n[[1]]", "n:80", "é"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }
}
