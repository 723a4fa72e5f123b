//! C6: a connection between live processes breaks, or the network is out for a while. The job goes
//! on, with the bits of one in which nothing happened.

use std::net::Shutdown;
use std::time::Duration;
use std::{env, thread};

use byteps::{Compression, Op, Result};
use fastrand::Rng;
use rustix::process::Signal;

use crate::chaos::exchange_in_every_way;
use crate::job::{Job, Running, Who, Work};
use crate::lab::{Lab, address, in_lab};
use crate::process::{byteps, is_alive};
use crate::rank::{LEN, Rank, as_rank, is_released};
use crate::sockets::{Traffic, connections, listeners, reset};
use crate::tokens::forward_to;

/// Sums random numbers until the test releases the ranks, or for as many rounds as the case says.
/// Then it prints the number of rounds, and a hash of all results.
pub fn work_and_hash(rank: &Rank) -> Result<()> {
    let mut rounds = rank.rounds("weights", 4 * LEN)?;
    // The numbers are drawn once, so that the ranks spend their time on the network.
    let mut rng = Rng::with_seed(rank.rank() as u64);
    let numbers = Vec::from_iter((0..5 * LEN).map(|_| rng.f32()));
    let mut hash = 0_u64;
    let count: Option<usize> = rank.case().parse().ok();
    for round in 1.. {
        let draw = |len: usize| numbers[round % LEN..][..len].to_vec();
        let mut results = rounds.sum(draw(4 * LEN))?;
        if round == 1 {
            eprintln!("under way");
        }
        if rank.work == Work::Operations {
            // With error feedback, a chunk that counted twice would change all later rounds too.
            let how = Op::Average.compression(Compression::top_k(0.1));
            results.extend(rank.reduce("compressed", draw(LEN), how)?);
            exchange_in_every_way(rank, round)?;
        }
        for value in results {
            hash = (hash ^ u64::from(value.to_bits())).wrapping_mul(0x100_0000_01b3);
        }
        let is_last = count.map_or_else(is_released, |count| round == count);
        if rank.reduce("last", vec![u8::from(is_last)], Op::Max)? == [1] {
            eprintln!("result: {round} {hash:x}");
            break;
        }
    }
    Ok(())
}

/// Waits for a job that runs `work_and_hash`, and returns what each rank has printed.
pub fn results(running: Running) -> Vec<String> {
    let running = running.succeed();
    let result = |rank: usize| {
        let stderr = running.rank(rank).stderr();
        stderr.lines().find_map(|line| line.strip_prefix("result: ")).unwrap().to_owned()
    };
    (0..running.job.hosts.len()).map(result).collect()
}

/// Resets one connection of this kind in a random process. Returns whether that process had one.
fn reset_any(running: &Running, traffic: Traffic, rng: &mut Rng) -> bool {
    let (_, process) = rng.choice(&running.members).unwrap();
    assert!(is_alive(process.child.id()), "{:?}\n{}", running.job, running.logs());
    rng.choice(connections(process, &running.job.address, traffic)).inspect(reset).is_some()
}

#[test]
fn c6_resets_at_200_random_moments_give_the_same_bits_as_none() {
    as_rank(work_and_hash);
    let seed = env::var("RESET_SEED").map_or(0, |text| text.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    for job in [
        Job::new("aabb"),
        Job { servers: 1, has_scheduler: true, ..Job::new("abc") }.with("BYTEPS_LANES", 2),
        Job { is_on_gpu: true, ..Job::new("aab") },
        Job { work: Work::Trainer, ..Job::new("ab") },
        Job { work: Work::Store, servers: 1, ..Job::new("aab") },
    ] {
        let running = job.clone().with("BYTEPS_LOG_LEVEL", "DEBUG").start().under_way();
        // The resets go on until at least one has destroyed data on its way.
        let has_lost_data = || running.logs().contains("bytes again");
        for turn in (0..2000).take_while(|&turn| turn < 200 || !has_lost_data()) {
            thread::sleep(Duration::from_micros(rng.u64(..20_000)));
            let traffic = if turn % 3 == 0 { Traffic::Control } else { Traffic::Data };
            while !reset_any(&running, traffic, &mut rng) {}
        }
        assert!(has_lost_data(), "{}", running.logs());
        running.wait_until_said("reconnected the link").wait_until_said("reconnected to the coord");
        let with_resets = results(running.release());
        let (rounds, _) = with_resets[0].split_once(' ').unwrap();
        assert_eq!(results(job.case(rounds).start()), with_resets, "RESET_SEED={seed}");
    }
}

/// By default the outage ends between TCP's retransmissions at about 6.2 and 12.6 seconds, and the
/// second would come too late. `OUTAGE="27 30"` sets another length and heartbeat timeout.
#[test]
fn c6_an_outage_shorter_than_the_heartbeat_timeout_is_survived() {
    as_rank(|rank| {
        if rank.case() != "late" {
            return work_and_hash(rank);
        }
        // This exchange needs new links, and begins during the outage.
        rank.work(1).map(|()| rank.hold())?;
        exchange_in_every_way(rank, 0)
    });
    in_lab(|| {
        let times = env::var("OUTAGE").unwrap_or("7 12".into());
        let (outage, limit) = times.split_once(' ').unwrap();
        let (unplugged, cut) = (Lab::new(3), Lab::new(3));
        let start = |lab: &Lab, job: Job| {
            lab.start(job.with("BYTEPS_HEARTBEAT_TIMEOUT", limit), &address(0)).under_way()
        };
        let late = start(&cut, Job::new("abbcc").case("late"));
        let jobs = [start(&unplugged, Job::new("aab")), start(&cut, Job::new("abc"))];
        // One job loses both kinds of connection, and the others only links.
        unplugged.set_unplugged(1, true);
        cut.set_cut(1, 2, true);
        let late = late.release();
        thread::sleep(Duration::from_secs(outage.parse().unwrap()));
        unplugged.set_unplugged(1, false);
        cut.set_cut(1, 2, false);
        for running in jobs {
            let job = running.job.clone();
            let with_outage = results(running.release());
            let (rounds, _) = with_outage[0].split_once(' ').unwrap();
            assert_eq!(results(cut.start(job.case(rounds), &address(0))), with_outage);
        }
        late.succeed();
    });
}

/// Starts a job in which heartbeats cannot explain any verdict.
fn start_patient(job: Job) -> Running {
    job.with("BYTEPS_HEARTBEAT_TIMEOUT", 600).start().under_way()
}

#[test]
fn c6_a_refused_reconnection_is_a_lost_link_at_once() {
    as_rank(|rank| rank.work(usize::MAX));
    let running = start_patient(Job { has_scheduler: true, ..Job::new("ab") });
    listeners(running.rank(0)).iter().for_each(|one| one.shutdown(Shutdown::Both).unwrap());
    connections(running.rank(0), &running.job.address, Traffic::Data).iter().for_each(reset);
    running.verdict(&["the link between rank 1 (", "and rank 0 (", "reconnecting was refused"]);
}

/// Asks the coordinator for the job's status, for which it sends a message to each member.
fn ask_for_status(running: &Running) {
    let status = byteps(["status", "--coordinator", &running.job.address]);
    running.as_member(Who::Scheduler, status).output().unwrap();
}

#[test]
fn c6_a_death_that_resets_the_connection_is_noticed_at_once_even_after_a_reconnection() {
    as_rank(|rank| rank.work(usize::MAX));
    for has_reconnected in [false, true] {
        let mut running = start_patient(Job::new("aa"));
        if has_reconnected {
            let control = connections(running.rank(1), &running.job.address, Traffic::Control);
            control.iter().for_each(reset);
            running.wait_until_said("reconnected to the coordinator");
        }
        ask_for_status(&running);
        // A process that dies with an unread message resets its connection.
        running.rank(1).signal(Signal::STOP);
        ask_for_status(&running);
        running.take(Who::Rank(1)).signal(Signal::KILL);
        running.verdict(&["rank 1 (", ") died"]);
    }
}

#[test]
fn c6_a_proxy_that_closes_its_connections_is_no_death_and_hides_none() {
    as_rank(|rank| rank.work(usize::MAX));
    for victim in [0, 1] {
        let job = Job::new("ab");
        let proxy = forward_to(job.address.clone());
        let mut running = start_patient(job.with_for(Who::Rank(1), "BYTEPS_COORDINATOR", &proxy));
        // The proxy passes a reset on as an orderly close.
        connections(running.rank(1), &proxy, Traffic::Control).iter().for_each(reset);
        running.wait_until_said("reconnected to the coordinator");
        running.take(Who::Rank(victim)).signal(Signal::KILL);
        running.verdict(&[&format!("rank {victim} ("), "died"]);
    }
}
