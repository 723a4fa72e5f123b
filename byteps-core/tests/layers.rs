//! The core's top-level modules are layers: each uses only those that `lib.rs` declares before it.
//! The trainer and the key-value store keep further from the wire than that order demands.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// A file's code, without its comments and without what is compiled only for tests.
fn product_code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    let mut code = String::new();
    let mut is_for_tests = false;
    for line in lines {
        if !is_for_tests {
            code.push_str(line);
            code.push('\n');
        }
        is_for_tests = line.trim() == "#[cfg(test)]";
    }
    code
}

fn product_files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return if path.ends_with("tests.rs") { Vec::new() } else { vec![path.to_owned()] };
    }
    let entries = fs::read_dir(path).unwrap();
    entries.flat_map(|entry| product_files(&entry.unwrap().path())).collect()
}

fn first_word(text: &str) -> &str {
    let text = text.trim_start();
    text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The names that follow a `::`. They are `a` in `a::b`, and `a` and `c` in `{a::b, c}`.
fn first_segments(path: &str) -> Vec<&str> {
    let Some(list) = path.strip_prefix('{') else { return vec![first_word(path)] };
    let mut names = vec![first_word(list)];
    let mut depth = 0;
    for (at, c) in list.char_indices() {
        match c {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 => names.push(first_word(&list[at + 1..])),
            _ => {}
        }
    }
    names
}

/// The names at the crate's root that a file uses: top-level modules, and what the crate exports.
fn root_names_used(file: &Path) -> Vec<String> {
    let code = product_code(file);
    let depth = file.strip_prefix(source_folder()).unwrap().components().count();
    let way_to_root = "super::".repeat(depth - usize::from(file.ends_with("mod.rs")));
    let paths = code.split("crate::").skip(1).chain(code.split(&way_to_root).skip(1));
    paths.flat_map(first_segments).map(str::to_owned).collect()
}

#[test]
fn no_layer_uses_a_later_one() {
    let root = product_code(&source_folder().join("lib.rs"));
    let layers: Vec<&str> = root.split("mod ").skip(1).map(first_word).collect();
    assert!(layers.len() > 10, "{layers:?}");

    // A layer may also be reached through a name that the crate exports from it.
    let mut layer_of: HashMap<&str, usize> = layers.iter().copied().zip(0..).collect();
    for export in root.split("pub use ").skip(1) {
        let export = export.split(';').next().unwrap();
        if let Some(&layer) = layer_of.get(first_word(export)) {
            let names = first_segments(export.rsplit("::").next().unwrap());
            layer_of.extend(
                names.into_iter().filter(|name| !name.is_empty()).map(|name| (name, layer)),
            );
        }
    }

    let mut violations = Vec::new();
    for (position, layer) in layers.iter().enumerate() {
        let folder = source_folder().join(layer);
        let path = if folder.exists() { folder } else { folder.with_extension("rs") };
        for file in product_files(&path) {
            for name in root_names_used(&file) {
                if layer_of.get(name.as_str()).is_some_and(|&used| used > position) {
                    violations.push(format!("{} uses {name}", file.display()));
                }
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

/// They reach the owners only through `store_client` and the runtime's calls, so they can neither
/// build a packet nor choose an action.
#[test]
fn the_trainer_and_the_kvstore_know_nothing_of_the_wire() {
    let allowed = [
        "compute",
        "diloco",
        "kvstore",
        "log",
        "runtime",
        "state",
        "store_client",
        "tensor",
        "trainer",
    ];
    // These methods of the runtime deal in the types of lower layers, and need no import.
    let lower_methods = [".rule()", ".prepare(", ".submit(", ".name_entry(", ".view()"];
    let root = product_code(&source_folder().join("lib.rs"));
    let layers: Vec<&str> = root.split("mod ").skip(1).map(first_word).collect();

    let mut violations = Vec::new();
    for folder in ["trainer", "kvstore"] {
        for file in product_files(&source_folder().join(folder)) {
            let mut code = product_code(&file);
            let mut used = root_names_used(&file);
            if file.ends_with("sharder.rs") {
                // A sharder may outlive its job, so it holds the job's members and not a runtime.
                assert_eq!(code.matches("plan::").count(), code.matches("plan::View;").count());
                used.retain(|name| name != "plan");
                code = code.replace(".view()", "");
            }
            used.retain(|name| layers.contains(&&name[..]) && !allowed.contains(&&name[..]));
            used.extend(lower_methods.into_iter().filter(|m| code.contains(m)).map(String::from));
            violations.extend(used.iter().map(|name| format!("{} uses {name}", file.display())));
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

/// The strategies themselves are private to their folder. Only these two enums could tell them
/// apart.
#[test]
fn only_the_strategies_ask_which_strategy_is_in_use() {
    let trainer = source_folder().join("trainer");
    for file in product_files(&trainer) {
        if !file.starts_with(trainer.join("strategy")) {
            let code = product_code(&file);
            for variant in ["StrategyKind::", "Coupling::"] {
                assert!(!code.contains(variant), "{} names {variant}", file.display());
            }
        }
    }
}
