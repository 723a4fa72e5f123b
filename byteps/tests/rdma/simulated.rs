//! What needs the simulated adapters: their counts, and their faults.

use std::os::unix::process::CommandExt;
use std::process::Command;

use byteps::{Op, Result, Runtime, Tensor};
use byteps_verbs_sim::registrations;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::job::{Job, Running, Who, Work};
use crate::jobs::{layouts, use_everything};
use crate::process::{Process, byteps};
use crate::rank::{Rank, as_rank};

const DEVICE: &str = "BYTEPS_RDMA_DEVICE";
const CHUNK_BYTES: usize = 64 << 10;

/// The length of a tensor of 6 MiB.
const LARGE_LEN: usize = 3 << 19;

/// Reduces and sends a tensor until a step has registered nothing on any rank. No step may copy any of it.
fn send_in_place(rank: &Rank, tensor: &mut impl Tensor) -> Result<()> {
    for _ in 0..30 {
        let (before, registered_before) = (rank.statistics(), registrations());
        rank.push_pull("tensor", tensor, Op::Max)?;
        Runtime::reduce(rank, "reduced", tensor, Op::Max, 0)?;
        match rank.rank() {
            0 => rank.send(&mut *tensor, rank.size() - 1, 0)?,
            last if last == rank.size() - 1 => rank.recv(tensor, 0, 0).map(drop)?,
            _ => {}
        }
        let after = rank.statistics();
        assert!(after.sent_bytes - before.sent_bytes > LARGE_LEN as u64);
        // The next small reduction may have begun on other ranks, and its result is copied.
        assert!(after.staged_bytes - before.staged_bytes <= 16, "{after}");
        let mut count = (registrations() - registered_before) as i64;
        rank.push_pull("count", &mut count, Op::Max)?;
        if count == 0 {
            return Ok(());
        }
    }
    panic!("every step registers memory");
}

#[test]
fn gpu_tensors_and_shared_buffers_are_sent_with_no_copy_and_no_new_registration() {
    as_rank(|rank| match rank.place.0 {
        Some(_) => send_in_place(rank, &mut rank.place.put(vec![1_f32; LARGE_LEN])),
        None => send_in_place(rank, &mut rank.shared::<f32>(LARGE_LEN)?),
    });
    for job in ["ab", "aabb"].into_iter().flat_map(Job::on_both) {
        job.over_rdma().with("BYTEPS_PARTITION_BYTES", CHUNK_BYTES).succeed();
    }
}

#[test]
fn a_trainer_that_is_alone_on_its_host_sends_its_gradients_with_no_copy() {
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", LARGE_LEN)?;
        let before = rank.statistics().staged_bytes;
        rounds.run(2)?;
        assert!(rank.statistics().staged_bytes - before < 4096, "{}", rank.statistics());
        Ok(())
    });
    Job { work: Work::Trainer, ..Job::new("ab") }.over_rdma().succeed();
}

/// The simulation refuses a heap's memory, so this also shows that none is registered.
#[test]
fn a_tensor_on_the_heap_is_copied_and_counted() {
    as_rank(|rank| {
        rank.reduce("heap", vec![1_f32; LARGE_LEN], Op::Sum)?;
        let staged_bytes = rank.statistics().staged_bytes as usize;
        assert!(staged_bytes.abs_diff(4 * LARGE_LEN / 2) <= CHUNK_BYTES, "{staged_bytes}");
        Ok(())
    });
    Job::new("ab").over_rdma().with("BYTEPS_PARTITION_BYTES", CHUNK_BYTES).succeed();
}

#[test]
fn failed_queue_pairs_are_replaced_and_change_no_bit() {
    as_rank(use_everything);
    for job in layouts() {
        let running = job.clone().over_rdma().with(DEVICE, "flaky").start();
        running.wait_until_said("reconnected the link");
        assert_eq!(running.result(), job.start().result());
    }
}

#[test]
fn what_keeps_a_rank_from_using_rdma_is_named() {
    as_rank(|rank| rank.push_pull("x", &mut rank.shared::<f32>(LARGE_LEN)?, Op::Sum).map(drop));
    let folder = tempfile::tempdir().unwrap();
    // The loader gives up at an empty file, where it would search on after a missing one.
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    let job = || Job::new("ab").over_rdma();
    let second = |job: Job, name, value: &str| job.with_for(Who::Rank(1), name, value);
    let no_library =
        second(job(), "LD_PRELOAD", "").with("LD_LIBRARY_PATH", folder.path().display());
    for (job, phrase) in [
        (no_library, "cannot use RDMA: libibverbs.so.1 cannot be loaded"),
        (second(job(), DEVICE, "down"), "cannot use RDMA: down:1 is down"),
        (second(job(), DEVICE, "mlx5_9"), "names mlx5_9, but this host has only down:1, dying:1"),
        (second(job(), "BYTEPS_RDMA_GID_INDEX", "1"), "BYTEPS_RDMA_GID_INDEX is 1, but"),
        (
            second(job().with(DEVICE, "roce"), DEVICE, "tight"),
            "tight:1 refuses to register 6291456",
        ),
        (second(job(), DEVICE, "roce"), "cannot join InfiniBand and RoCE"),
        (job().with(DEVICE, "unplugged"), "does not reach the peer (transport retry counter"),
        (second(job(), "BYTEPS_TRANSPORT", "TCP"), "has BYTEPS_TRANSPORT="),
    ] {
        job.start().verdict(&["rank 1 ", phrase]);
    }
}

#[test]
fn a_port_that_goes_down_for_good_is_named() {
    as_rank(|rank| rank.work(usize::MAX));
    let job = Job::new("ab").over_rdma().with(DEVICE, "dying").with("BYTEPS_HEARTBEAT_TIMEOUT", 3);
    job.start().verdict(&["the RDMA port dying:1", "is down"]);
}

fn doctor(job: Job, adjust: impl Fn(&mut Command)) -> Running {
    let mut running = job.prepare();
    for who in running.job.everyone() {
        let mut command = running.as_member(who, byteps(["doctor"]));
        adjust(&mut command);
        running.add_as(who, &mut command);
    }
    running
}

#[track_caller]
fn assert_reports(mut running: Running, status: i32, phrases: &[&str]) {
    let mut first = running.take(Who::Rank(0));
    first.expect_status(status);
    let report = first.stdout();
    assert!(phrases.iter().all(|phrase| report.contains(phrase)), "not {phrases:?} in:\n{report}");
}

#[test]
fn doctor_says_when_rdma_could_be_used_and_what_is_wrong_with_it() {
    let over_tcp = || Job::new("ab").over_rdma().with("BYTEPS_TRANSPORT", "tcp");
    let could = "rank 1 could use RDMA on sound:1 (InfiniBand, 100 Gbit/s, MTU 4096, GID 3: ";
    assert_reports(doctor(over_tcp(), |_| {}), 0, &[could, "set BYTEPS_TRANSPORT=rdma"]);
    let one_is_down = over_tcp().with_for(Who::Rank(1), DEVICE, "down");
    assert_reports(doctor(one_is_down, |_| {}), 0, &["cannot use RDMA: down:1 is down"]);

    let lower_limit = |command: &mut Command| {
        let limit = Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) };
        // SAFETY: between fork and exec the closure only makes system calls.
        unsafe {
            command.pre_exec(move || {
                // Only root has this capability, which lifts the limit, and only root can give it up.
                let _ = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
                Ok(setrlimit(Resource::Memlock, limit)?)
            })
        };
    };
    let running = doctor(Job::new("ab").over_rdma().with(DEVICE, "roce"), lower_limit);
    let findings =
        ["problem: rank 0", "may lock 64 KiB", "MTU is below 4096", "no router passes on"];
    assert_reports(running, 1, &[&["in use, over RDMA: from "], &findings[..]].concat());
}

#[test]
fn doctor_checks_the_port_without_a_launcher_too() {
    let report = |device, status| {
        let mut command = byteps(["doctor"]);
        Process::run(command.envs(byteps_verbs_sim::env()).env(DEVICE, device), status).stdout()
    };
    let unknown = report("mlx5_0", 1);
    assert!(unknown.contains("cannot use RDMA: BYTEPS_RDMA_DEVICE names"), "{unknown}");
    let down = report("down", 1);
    assert!(down.contains("cannot use RDMA: down:1 is down"), "{down}");
}

#[test]
fn selftest_sends_gpu_tensors_over_rdma_and_names_a_port_that_is_down() {
    let simulation = byteps_cuda_sim::Simulation::new();
    let selftest = |device| {
        let mut command = byteps(["selftest", "--device", "cuda", "--timeout", "80"]);
        command.envs(simulation.env()).envs(byteps_verbs_sim::env()).env(DEVICE, device);
        command
    };
    let table = Process::run(&mut selftest("sound"), 0).stdout();
    assert!(table.contains("NCCL + copies + RDMA"), "{table}");
    let error = Process::run(&mut selftest("down"), 1).stderr();
    assert!(error.contains("cannot use RDMA: down:1 is down"), "{error}");
}
