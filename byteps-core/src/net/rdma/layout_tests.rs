//! Has the C compiler compare `sys.rs` with the real `<infiniband/verbs.h>`.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use super::sys::{CONSTANTS, FIELDS, FUNCTIONS, STRUCTS, ibv_port_attr};

/// The exported `ibv_query_port` fills the first fields of an `ibv_port_attr`, under another name.
const PREAMBLE: &str = "#define _compat_ibv_port_attr ibv_port_attr
#include <infiniband/verbs.h>
#include <stddef.h>
";

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    match rust {
        "()" | "c_void" => "void".into(),
        "*const c_char" => "const char *".into(),
        "c_int" => "int".into(),
        "c_uint" => "unsigned int".into(),
        "u8" => "uint8_t".into(),
        "u32" => "uint32_t".into(),
        "usize" => "size_t".into(),
        "isize" => "ssize_t".into(),
        name => format!("struct {name}"),
    }
}

fn conditions() -> Vec<String> {
    let mut all =
        Vec::from_iter(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    for (name, path, offset, size) in FIELDS.iter().filter(|field| !field.1.starts_with('_')) {
        all.push(format!("offsetof(struct {name}, {path}) == {offset}"));
        all.push(format!("sizeof(((struct {name} *)0)->{path}) == {size}"));
    }
    for (name, size, _) in STRUCTS.iter().filter(|(.., extent)| *extent == "whole") {
        all.push(format!("sizeof(struct {name}) == {size}"));
    }
    all.push(format!("sizeof(struct ibv_port_attr) <= {}", size_of::<ibv_port_attr>()));
    for (name, result, arguments) in FUNCTIONS {
        let arguments = Vec::from_iter(arguments.iter().map(|argument| c_type(argument)));
        let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
        let result = c_type(result);
        all.push(format!(
            "__builtin_types_compatible_p(__typeof__({name}), {result} ({arguments}))"
        ));
    }
    all
}

/// Returns the compiler's complaints, if it has any.
fn compile(conditions: &[String]) -> Option<String> {
    let mut source = PREAMBLE.to_owned();
    for condition in conditions {
        writeln!(source, "_Static_assert({condition}, \"{condition}\");").unwrap();
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn the_binding_agrees_with_the_real_header() {
    if compile(&[]).is_some() && std::env::var_os("CI").is_none() {
        return eprintln!("skipped: libibverbs-dev is not installed");
    }
    assert_eq!(compile(&conditions()), None);
    assert!(compile(&["sizeof(struct ibv_wc) == 1".into()]).is_some());
}
