//! What `byteps run` gives its ranks, and what it does with their output.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::process::{Process, byteps, run_script};

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn each_stream_keeps_its_lines_under_the_rank() {
    let run = Process::run(&mut run_script("-n 2", "echo out $RANK; echo err $RANK >&2"), 0);
    assert_eq!(sorted_lines(&run.stdout()), ["[0] out 0", "[1] out 1"]);
    assert_eq!(sorted_lines(&run.stderr()), ["[0] err 0", "[1] err 1"]);
}

#[test]
fn each_rank_gets_its_share_of_the_cores_unless_the_user_has_chosen() {
    let cores = std::thread::available_parallelism().unwrap().get();
    for (ranks, chosen, wanted) in
        [(1, None, cores), (cores, None, 1), (cores + 1, None, 1), (2, Some("7"), 7)]
    {
        let mut command = run_script(&format!("-n {ranks}"), "echo $OMP_NUM_THREADS");
        command.envs(chosen.map(|threads| ("OMP_NUM_THREADS", threads)));
        let stdout = Process::run(&mut command, 0).stdout();
        let right = stdout.lines().filter(|line| line.ends_with(&format!("] {wanted}")));
        assert_eq!(right.count(), ranks, "{stdout}");
    }
}

#[test]
fn arguments_after_the_program_are_the_programs() {
    for start in ["run -n 1", "run -n 1 --"] {
        let arguments = start.split(' ').chain(["printf", "%s|", "-n", "--help", "--", "a $b"]);
        assert_eq!(Process::run(&mut byteps(arguments), 0).stdout(), "[0] -n|--help|--|a $b|\n");
    }
}

#[test]
fn any_bytes_pass_and_the_last_line_is_ended() {
    let run = Process::run(&mut run_script("-n 1", r"printf 'a\377\000b\r\n\nlast'"), 0);
    assert_eq!(fs::read(run.path("stdout")).unwrap(), b"[0] a\xff\0b\r\n[0] \n[0] last\n");
}

#[test]
fn long_lines_stay_whole_when_both_streams_share_a_pipe() {
    let script = r"line() { head -c 200000 /dev/zero | tr '\0' $RANK; echo; }
        for i in 1 2 3; do line; line >&2; done";
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut run = Process::start_with(&mut run_script("-n 3", script), |command| {
        command.stdout(writer.try_clone().unwrap()).stderr(writer)
    });
    let mut output = String::new();
    reader.read_to_string(&mut output).unwrap();
    run.expect_status(0);
    let line = |rank: usize| format!("[{rank}] {}", rank.to_string().repeat(200_000));
    assert!(sorted_lines(&output).into_iter().eq((0..18).map(|index| line(index / 6))));
}

#[test]
fn a_closed_pipe_ends_the_job_quietly() {
    let mut yes = byteps(["run", "-n", "2", "yes"]);
    let mut run = Process::start_with(&mut yes, |command| command.stdout(Stdio::piped()));
    run.child.stdout.take().unwrap().read_exact(&mut [0; 6]).unwrap();
    run.expect_status(141);
    assert_eq!(run.stderr(), "");
}

#[test]
fn a_reader_that_stalls_does_not_hold_up_an_interrupt() {
    let mut yes = byteps(["run", "-n", "2", "yes"]);
    let mut run = Process::start_with(&mut yes, |command| command.stdout(Stdio::piped()));
    run.child.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    run.signal(Signal::TERM);
    run.expect_status(143);
}

#[test]
fn lost_output_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let mut run = Process::start_with(&mut run_script("-n 1", "echo hi"), |c| c.stdout(full));
    run.expect_status(1);
    run.expect_stderr("cannot write the output");
}

#[test]
fn only_rank_0_reads_the_input() {
    let mut run = Process::start(byteps(["run", "-n", "3", "cat"]).stdin(Stdio::piped()));
    run.child.stdin.take().unwrap().write_all(b"one\ntwo\n").unwrap();
    run.expect_status(0);
    assert_eq!(run.stdout(), "[0] one\n[0] two\n");
}

#[test]
fn ranks_get_the_jobs_variables_and_each_job_its_own_token() {
    let mut tokens = HashSet::new();
    for _ in 0..2 {
        let mut command = byteps(["run", "-n", "2", "--servers", "1", "env"]);
        // As inside another job.
        command.env("BYTEPS_RANK", "5").env("BYTEPS_SIZE", "8").env("BYTEPS_COORDINATOR", "a:1");
        let stdout = Process::run(&mut command, 0).stdout();
        let all: HashMap<_, _> = stdout.lines().filter_map(|line| line.split_once('=')).collect();
        let get = |rank: &str, name: &str| all[format!("[{rank}] {name}").as_str()];
        for rank in ["0", "1"] {
            assert_eq!(["BYTEPS_RANK", "RANK", "LOCAL_RANK"].map(|n| get(rank, n)), [rank; 3]);
            assert_eq!(["BYTEPS_SIZE", "WORLD_SIZE"].map(|name| get(rank, name)), ["2"; 2]);
            assert_eq!(get(rank, "BYTEPS_NUM_SERVERS"), "1");
        }
        for name in ["BYTEPS_COORDINATOR", "BYTEPS_TOKEN", "MASTER_ADDR", "MASTER_PORT"] {
            assert_eq!(get("0", name), get("1", name));
        }
        let master = format!("{}:{}", get("0", "MASTER_ADDR"), get("0", "MASTER_PORT"));
        let coordinator = get("0", "BYTEPS_COORDINATOR");
        assert!(coordinator.starts_with("127.0.0.1:") && coordinator != master, "{coordinator}");
        assert!(tokens.insert(get("0", "BYTEPS_TOKEN").to_owned()));
    }
}
