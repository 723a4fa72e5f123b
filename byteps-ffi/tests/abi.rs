//! C programs, built through pkg-config against an installed copy, as the ranks of real jobs.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::{env, fs};

use byteps::{Config, Scheduler};
use byteps_cuda_sim::Simulation;
use tempfile::TempDir;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_current() {
    let mut config = cbindgen::Config::from_root_or_default(CRATE);
    config.after_includes =
        Some(format!("\n#define BYTEPS_VERSION \"{}\"", env!("CARGO_PKG_VERSION")));
    let builder =
        cbindgen::Builder::new().with_config(config).with_src(format!("{CRATE}/src/lib.rs"));
    let (mut header, path) = (Vec::new(), format!("{CRATE}/include/byteps.h"));
    builder.generate().unwrap().write(&mut header);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &header).unwrap();
    }
    assert!(fs::read(path).unwrap() == header, "run this test with UPDATE_HEADER=1");
}

/// Installs the libraries into a new folder, and has the script build `program` there.
fn build(source: &str, script: &str) -> TempDir {
    let (prefix, test) = (TempDir::new().unwrap(), env::current_exe().unwrap());
    let mut install = Command::new(format!("{CRATE}/install"));
    assert!(install.arg(prefix.path()).arg(test.parent().unwrap()).status().unwrap().success());
    let mut compile = Command::new("sh");
    compile.args(["-ec", script, &format!("{CRATE}/{source}")]).current_dir(&prefix);
    assert!(
        compile
            .env("PKG_CONFIG_PATH", prefix.path().join("lib/pkgconfig"))
            .status()
            .unwrap()
            .success()
    );
    prefix
}

const SHARED: &str = r#"cc -Wall -Wextra -Werror "$0" $(pkg-config --cflags --libs byteps) -ldl -Wl,-rpath,"$PWD/lib" -o program"#;

/// Starts a coordinator for two ranks, and returns a function that starts a rank.
fn launcher(
    folder: &Path,
    argument: &str,
    variables: &[(&str, OsString)],
) -> impl Fn(&str) -> Child {
    let encrypts = !variables.contains(&("BYTEPS_ENCRYPT", "0".into()));
    let config = Config::new().size(2).coordinator("127.0.0.1:0").encrypt(encrypts);
    let scheduler = Scheduler::start(&config).unwrap();
    move |rank| {
        let mut command = Command::new(folder.join("program"));
        command.arg(argument).current_dir(folder).env_clear().envs(variables.iter().cloned());
        command.envs([
            ("BYTEPS_RANK", rank),
            ("BYTEPS_SIZE", "2"),
            ("BYTEPS_COORDINATOR", &scheduler.address().to_string()),
        ]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }
}

fn job(folder: &Path, argument: &str, variables: &[(&str, OsString)]) -> [Output; 2] {
    let start = launcher(folder, argument, variables);
    ["0", "1"].map(&start).map(|rank| rank.wait_with_output().unwrap())
}

#[test]
fn the_example_runs_as_c_and_as_cpp_and_linked_statically() {
    let cpp = SHARED.replace("cc ", "c++ -x c++ ");
    let fixed = r#"rm lib/libbyteps.so*; cc -std=c99 -pedantic -Werror "$0" $(pkg-config --static --cflags --libs byteps) -Wl,--gc-sections,-S -o program"#;
    for script in [SHARED, &cpp, fixed] {
        for (rank, output) in
            job(build("examples/average.c", script).path(), "", &[]).iter().enumerate()
        {
            assert_eq!(
                String::from_utf8_lossy(&output.stdout),
                format!("rank {rank} of 2: the weight is 3.000\n"),
                "{output:?}"
            );
        }
    }
}

#[test]
fn the_example_is_clean_under_valgrind() {
    if Command::new("valgrind").arg("--version").output().is_err() && env::var_os("CI").is_none() {
        return eprintln!("skipped: there is no valgrind");
    }
    let wrap = r#"mv program plain
        printf '#!/bin/sh\nexec %s -q --leak-check=full --error-exitcode=9 ./plain\n' "$(command -v valgrind)" >program
        chmod +x program"#;
    let folder = build("examples/average.c", &format!("{SHARED}\n{wrap}"));
    // Valgrind takes the tags that ring's assembly code computes for uninitialised values.
    let ranks = job(folder.path(), "", &[("BYTEPS_ENCRYPT", "0".into())]);
    assert!(
        ranks.iter().all(|rank| rank.status.success() && !rank.stdout.is_empty()),
        "{ranks:#?}"
    );
}

#[test]
fn every_function_works_and_refuses_what_it_must() {
    let (folder, simulation) = (build("tests/calls.c", SHARED), Simulation::new());
    for part in ["lifecycle", "operations", "groups", "store", "gpu"] {
        let variables = if part == "gpu" { simulation.env() } else { Vec::new() };
        let ranks = job(folder.path(), part, &variables);
        assert!(ranks.iter().all(|rank| rank.status.success()), "{part}: {ranks:#?}");
    }
    let [survivor, _] = job(folder.path(), "death", &[]);
    assert!(survivor.status.success(), "{survivor:?}");
}

#[test]
fn a_program_goes_on_in_the_next_view_and_takes_in_a_joiner() {
    let folder = build("tests/calls.c", SHARED);
    let policy = [("BYTEPS_ON_LOSS", "shrink".into()), ("BYTEPS_MIN_RANKS", "2".into())];
    let start = launcher(folder.path(), "views", &policy);
    let [survivor, victim] = ["0", "1"].map(&start);
    let victim = victim.wait_with_output().unwrap();
    assert_eq!(victim.status.code(), None, "{victim:?}");
    let ranks = [survivor, start("1")].map(|rank| rank.wait_with_output().unwrap());
    assert!(ranks.iter().all(|rank| rank.status.success()), "{ranks:#?}");
}
