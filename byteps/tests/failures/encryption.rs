//! Someone on the path between two hosts reads and changes their traffic.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use byteps::Op;

use crate::job::{Job, Running, Who};
use crate::lab::in_lab;
use crate::rank::as_rank;
use crate::resets::{results, work_and_hash};

#[derive(Clone, Copy, Debug)]
enum Meddling {
    Change,
    Replay,
    /// Leaves some bytes out, and passes the later ones on.
    Cut,
    /// Closes the connection in the middle of a record.
    Truncate,
    /// Passes nothing on any more, in one direction, but keeps the connection open.
    Swallow,
}

/// What lies between rank 1 and one of rank 0's ports.
#[derive(Default)]
struct Path {
    capture: Mutex<Vec<u8>>,
    /// What is done to the next bytes that pass.
    next: Mutex<Option<Meddling>>,
}

impl Path {
    fn open(address: &str, target: String) -> Arc<Self> {
        let (listener, path) = (TcpListener::bind(address).unwrap(), Arc::<Self>::default());
        let shared = path.clone();
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let Ok(called) = TcpStream::connect(&target) else { continue };
                for ends in [[&caller, &called], [&called, &caller]] {
                    let (ends, path) = (ends.map(|end| end.try_clone().unwrap()), shared.clone());
                    thread::spawn(move || path.carry(ends));
                }
            }
        });
        path
    }

    fn carry(&self, [mut from, mut to]: [TcpStream; 2]) {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let mut bytes = buffer[..len].to_vec();
            let mut capture = self.capture.lock().unwrap();
            if capture.len() < 1 << 24 {
                capture.extend(&bytes);
            }
            drop(capture);
            let meddling = self.next.lock().unwrap().take();
            match meddling {
                Some(Meddling::Change) => bytes[len / 2] ^= 1,
                Some(Meddling::Replay) => bytes.extend_from_within(..),
                Some(Meddling::Cut | Meddling::Truncate) => bytes.truncate(len / 2),
                Some(Meddling::Swallow) => {
                    let _ = std::io::copy(&mut from, &mut std::io::sink());
                    break;
                }
                None => {}
            }
            if to.write_all(&bytes).is_err() || matches!(meddling, Some(Meddling::Truncate)) {
                break;
            }
        }
        let _ = (to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both));
    }
}

/// Starts a job of two hosts. Returns the paths of its link and of its connection to the coordinator.
fn start_watched(job: Job, port: u16) -> (Running, [Arc<Path>; 2]) {
    let link = Path::open(&format!("127.0.0.2:{port}"), format!("127.0.0.1:{port}"));
    let coordinator = format!("127.0.0.3:{port}");
    let control = Path::open(&coordinator, job.address.clone());
    let job = job
        .with_for(Who::Rank(0), "BYTEPS_INTERFACE", "127.0.0.1")
        .with_for(Who::Rank(0), "BYTEPS_ADVERTISE_ADDRESS", "127.0.0.2")
        .with_for(Who::Rank(0), "BYTEPS_PORT_RANGE", port)
        .with_for(Who::Rank(1), "BYTEPS_COORDINATOR", coordinator);
    (job.start(), [link, control])
}

#[test]
fn a_capture_has_no_name_and_no_byte_of_a_tensor_unless_encryption_is_off() {
    const TEXT: &[u8] = b"private gradient";
    as_rank(|rank| rank.reduce("private name", TEXT.repeat(50_000), Op::Max).map(drop));
    in_lab(|| {
        let plain = Job::new("ab").with("BYTEPS_ENCRYPT", 0);
        for (job, port, is_readable) in [(Job::new("ab"), 7001, false), (plain, 7002, true)] {
            let (running, paths) = start_watched(job, port);
            running.succeed();
            let [link, control] = paths.map(|path| path.capture.lock().unwrap().clone());
            let shows = |capture: &[u8]| capture.windows(7).any(|bytes| bytes == b"private");
            assert!(link.len() > 50_000 * TEXT.len());
            assert_eq!([shows(&link), shows(&control)], [is_readable; 2]);
        }
    });
}

#[test]
fn changed_replayed_and_cut_records_end_in_a_reconnection_and_change_no_bit() {
    use Meddling::*;
    as_rank(work_and_hash);
    in_lab(|| {
        let job =
            Job::new("ab").with("BYTEPS_LOG_LEVEL", "DEBUG").with("BYTEPS_HEARTBEAT_TIMEOUT", 5);
        let (running, [link, control]) = start_watched(job.clone(), 7001);
        let running = running.under_way();
        let on_link = [Change, Replay, Cut, Truncate].repeat(4).into_iter().chain([Swallow]);
        let on_link = on_link.map(|meddling| (&link, meddling, "reconnected the link"));
        let on_control =
            [Change, Replay, Truncate].map(|one| (&control, one, "reconnected to the coord"));
        for (path, meddling, sign) in on_link.chain(on_control) {
            let count = || running.rank(1).stderr().matches(sign).count();
            let before = count();
            *path.next.lock().unwrap() = Some(meddling);
            let has_reconnected = (0..3000).any(|_| {
                thread::sleep(Duration::from_millis(20));
                count() > before
            });
            assert!(has_reconnected, "{meddling:?}\n{}", running.logs());
            thread::sleep(Duration::from_millis(50));
        }
        let meddled = results(running.release());
        let (rounds, _) = meddled[0].split_once(' ').unwrap();
        assert_eq!(results(job.case(rounds).start()), meddled);
    });
}

#[test]
fn members_that_disagree_about_encryption_get_an_error() {
    as_rank(|rank| rank.work(1));
    for who in [Who::Rank(0), Who::Rank(1), Who::Server(0)] {
        let job = Job { servers: 1, ..Job::new("ab") }.with_for(who, "BYTEPS_ENCRYPT", 0);
        job.start().fail(&["BYTEPS_ENCRYPT"]);
    }
}
