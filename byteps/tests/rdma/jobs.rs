//! What must hold on any adapter.

use byteps::{Adam, Compression, InPlace, KVStore, Op, Result, StoreType};
use fastrand::Rng;
use xxhash_rust::xxh3::Xxh3;

use crate::cases::Heap;
use crate::every_call::run_every_call;
use crate::job::{Job, Who};
use crate::process::{Process, byteps};
use crate::program::as_trainer;
use crate::rank::{LEN, Rank, as_rank};
use crate::steering::job as surviving_job;

const CHUNK_BYTES: usize = 16 << 10;

/// Makes every kind of call, on the heap, in shared buffers, with codecs and on a store. It prints a hash of the
/// results whose bits depend on the order of a sum.
pub fn use_everything(rank: &Rank) -> Result<()> {
    run_every_call(rank, &Heap, 1, CHUNK_BYTES);
    let mut rng = Rng::with_seed(rank.rank() as u64);
    let mut hash = Xxh3::new();
    let mut note =
        |values: &[f32]| values.iter().for_each(|value| hash.update(&value.to_le_bytes()));
    let kv = KVStore::new(rank, StoreType::DistSync)?;
    kv.set_optimizer(Adam::new(0.01))?;
    kv.init("stored", &mut vec![1_f32; LEN])?;
    let mut shared = rank.shared::<f32>(10 * LEN)?;
    for _ in 0..3 {
        shared.fill_with(|| rng.f32());
        rank.push_pull("shared", &mut shared, Op::Average)?;
        note(&shared);
        for codec in ["none", "f16", "int8", "onebit", "topk:0.1"] {
            let mut values = Vec::from_iter((0..LEN).map(|_| rng.f32()));
            rank.push_pull(codec, &mut values, Op::Sum.compression(codec.parse::<Compression>()?))?;
            note(&values);
        }
        let mut values = Vec::from_iter((0..LEN).map(|_| rng.f32()));
        kv.pushpull("stored", InPlace, &mut values)?;
        note(&values);
    }
    eprintln!("result: {:016x}", hash.digest());
    Ok(())
}

/// Jobs for `use_everything`, with a server and with several lanes.
pub fn layouts() -> [Job; 2] {
    let jobs = [Job { servers: 1, ..Job::new("aab") }, Job::new("abc").with("BYTEPS_LANES", 2)];
    jobs.map(|job| job.with("BYTEPS_PARTITION_BYTES", CHUNK_BYTES))
}

#[test]
fn calls_codecs_and_a_store_give_the_same_bits_as_over_tcp() {
    as_rank(use_everything);
    for job in layouts() {
        let running = job.clone().over_rdma().with("BYTEPS_LOG_LEVEL", "INFO").start();
        running.wait_until(Who::Rank(0), "; RDMA on ");
        assert_eq!(running.result(), job.start().result());
    }
}

#[test]
fn a_killed_peer_is_named_in_the_verdict() {
    as_rank(|rank| rank.work(usize::MAX));
    let mut running = Job::new("abc").over_rdma().start().under_way();
    running.kill(Who::Rank(1));
    running.verdict(&["rank 1 (host "]);
}

/// `finish` compares the result with that of an unbroken job over TCP.
#[test]
fn a_job_that_replaces_killed_processes_ends_with_the_bits_of_an_unbroken_one() {
    as_trainer();
    let job = Job { servers: 1, ..surviving_job("aab", "replace") }.over_rdma();
    let mut running = job.start().under_way();
    for who in [Who::Rank(2), Who::Server(0), Who::Rank(0)] {
        running.kill(who);
        running.restart(who);
    }
    running.finish();
}

#[test]
fn sums_stay_right_while_forked_children_read_a_shared_buffer() {
    as_rank(|rank| {
        let mut shared = rank.shared::<f32>(10 * LEN)?;
        let mut on_heap = rank.rounds("heap", LEN)?;
        for round in 0..4 {
            shared.fill(round as f32);
            rank.push_pull("shared", &mut shared, Op::Sum)?;
            let is_right = || shared.iter().all(|&sum| sum == (round * rank.size()) as f32);
            assert!(is_right());
            let mut status = -1;
            // SAFETY: the child only reads the buffer, which the rank does not write until the child has ended.
            let child = unsafe { libc::fork() };
            if child == 0 {
                std::process::exit((!is_right()).into());
            }
            on_heap.run(1)?;
            // SAFETY: the pointer is to a live integer.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
        Ok(())
    });
    Job::new("aab").over_rdma().succeed();
}

#[test]
fn selftest_takes_rdma_between_hosts() {
    let mut command = byteps(["selftest", "--device", "cpu", "--timeout", "80"]);
    let table = Process::run(command.envs(byteps_verbs_sim::env()), 0).stdout();
    assert!(table.starts_with("RDMA on ") && !table.contains("TCP"), "{table}");
    assert!(table.contains("shared memory + RDMA + server"), "{table}");
}
