//! Fuzzes the reader of Slurm's lists of nodes.

use super::input::FuzzInput;
use crate::config::launcher::slurm::first_host;

/// Reads the bytes as a list, and then as the choices that make a valid list with a known first
/// host.
pub fn node_lists(bytes: &[u8]) {
    let list = String::from_utf8_lossy(bytes);
    if let Some(host) = first_host(&list) {
        let mut rest = list.chars();
        assert!(host.chars().all(|wanted| rest.any(|c| c == wanted)), "{host} is not in {list}");
        assert_eq!(first_host(&host).as_ref(), Some(&host));
    }
    let input = &mut FuzzInput(bytes);
    let mut list = String::new();
    let mut host = String::new();
    for _ in 0..=input.below(3) {
        let plain = input.pick(&["n", "gpu-", "a.b_", "7"]);
        let width = input.below(5);
        let first = format!("{:0width$}", input.byte());
        let others = input.pick(&["", "-300", ",999", "-300,400-500"]);
        list += &format!("{plain}[{first}{others}]");
        host += &format!("{plain}{first}");
    }
    list += input.pick(&["", ",login", " x[1-2]", "\n"]);
    assert_eq!(first_host(&list), Some(host), "{list}");
}
