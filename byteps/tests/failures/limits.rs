//! E5: a call beyond one of byteps's stated limits is refused at once, and a limit of the system is
//! named.

use byteps::Op;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::job::{Job, Who};
use crate::rank::{as_process, as_rank, assert_refused};

fn set_limit(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
}

#[test]
fn e5_too_many_ranks_or_servers_are_refused() {
    as_rank(|_| panic!("the job has formed"));
    Job::new("a").with("BYTEPS_SIZE", 65_537).start().fail(&["BYTEPS_SIZE is 65537", "to 65536"]);
    Job::new("a")
        .with("BYTEPS_NUM_SERVERS", 1_u64 << 40)
        .start()
        .fail(&["BYTEPS_NUM_SERVERS", "to 65536"]);
    Job::new("a")
        .with("BYTEPS_PARTITION_BYTES", 1 << 29)
        .start()
        .fail(&["BYTEPS_PARTITION_BYTES", "to 268435456"]);
}

#[test]
fn e5_a_long_name_or_a_huge_tensor_is_refused_and_the_job_goes_on() {
    as_rank(|rank| {
        let longest = "n".repeat(4096);
        assert_eq!(rank.reduce(&longest, vec![1], Op::Sum)?, [2]);
        assert_refused(rank.reduce(&format!("{longest}n"), vec![1], Op::Sum), "4096");
        assert_refused(rank.namespace(&longest).barrier(), "4096");
        let (len, flags) =
            ((1 << 40) + 1, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        // SAFETY: a new mapping is zeros that no one else has. A system that cannot make it is skipped.
        let huge = unsafe {
            let start = libc::mmap(
                std::ptr::null_mut(),
                len,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
            (start != libc::MAP_FAILED)
                .then(|| std::slice::from_raw_parts_mut(start.cast::<u8>(), len))
        };
        huge.into_iter()
            .for_each(|huge| assert_refused(rank.push_pull("x", huge, Op::Sum), "1 TiB"));
        rank.work(1)
    });
    Job::new("ab").succeed();
}

#[test]
fn e5_one_name_too_many_is_refused() {
    as_process(|| {
        let bps = byteps::Runtime::start(byteps::Config::new())?;
        let sum = |at: usize| bps.push_pull(&at.to_string(), &mut [1], Op::Sum);
        (0..1 << 20).try_for_each(|at| sum(at).map(drop))?;
        assert_refused(sum(1 << 20), "limit of 1048576 names");
        sum(0).map(drop)
    });
    Job::new("a").succeed();
}

#[test]
fn running_out_of_memory_names_the_limit() {
    as_rank(|rank| {
        let mut values = vec![1_f32; 64 << 20];
        let size = std::fs::read_to_string("/proc/self/statm").unwrap();
        let size = 4096 * size.split(' ').next().unwrap().parse::<u64>().unwrap();
        rank.is(1).then(|| set_limit(Resource::As, size + (16 << 20)));
        if rank.is(1) {
            let error = rank.shared::<f32>(64 << 20).unwrap_err();
            assert!(error.to_string().contains("ulimit -v"), "{error}");
        }
        let made = byteps::KVStore::new(rank, byteps::StoreType::DistSync)?.init(0, &mut values);
        Err(rank.abort(&made.unwrap_err().to_string()))
    });
    // Otherwise a thread's arena may have reserved enough already.
    Job::new("ab").with("MALLOC_ARENA_MAX", 1).start().verdict(&["rank 1 (", "ulimit -v"]);
}

#[test]
fn running_out_of_descriptors_at_any_point_names_the_limit() {
    as_process(|| {
        std::env::var("TEST_FILES")
            .iter()
            .for_each(|limit| set_limit(Resource::Nofile, limit.parse().unwrap()));
        crate::rank::Rank::new(byteps::init()?).work(1)
    });
    for victim in [0, 1, 2] {
        let fits = |limit: u64| {
            let job = Job::new("aab").with_for(Who::Rank(victim), "TEST_FILES", limit);
            let mut running = job.start();
            let mut victim = running.take(Who::Rank(victim));
            let error = crate::job::error_of(&mut victim);
            assert!(
                error.as_ref().is_none_or(|error| error.contains("ulimit -n")),
                "{limit}: {error:?}"
            );
            error.or_else(|| (victim.expect_status(0), None).1).is_none()
        };
        assert!(!fits(3) && (4..60).any(fits));
    }
}
