//! Runs every fuzz target on seeded noise, and on damaged copies of valid inputs.

use std::fs;
use std::panic::catch_unwind;

use fastrand::Rng;

fn run(body: fn(&[u8]), runs: u64, valid: &[impl AsRef<[u8]>]) {
    let errors_only = tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).finish();
    let _quiet = tracing::subscriber::set_default(errors_only);
    for seed in 0..runs {
        let mut random = Rng::with_seed(seed);
        let mut bytes = Vec::new();
        if let Some(valid) = random.choice(valid).filter(|_| seed % 2 == 0) {
            bytes.extend(valid.as_ref());
            for _ in 0..random.usize(..3) {
                let at = random.usize(..bytes.len());
                let new = [random.digit(10) as u8, random.u8(..)][random.usize(..2)];
                bytes.splice(at..at + random.usize(..2), [new]);
            }
        } else {
            // Small bytes are more often valid tags and lengths.
            let most = [3, 15, 255][random.usize(..3)];
            bytes.resize_with(random.usize(..1000), || random.u8(..=most));
        }
        assert!(catch_unwind(|| body(&bytes)).is_ok(), "seed {seed}");
    }
}

const NONE: &[&str] = &[];

#[test]
fn no_frame_makes_an_owner_or_a_carrier_panic() {
    run(super::frames, 5000, NONE);
}

#[test]
fn no_message_makes_the_coordinator_or_a_leader_panic() {
    run(super::control, 5000, NONE);
}

#[test]
fn no_setting_or_payload_makes_a_codec_panic() {
    run(
        super::codecs,
        3000,
        &["topk:0.01,momentum=0.9", "randomk:10%,seed=7", "natural:7,feedback"],
    );
}

#[test]
fn no_list_of_nodes_makes_its_reader_panic_or_invent_a_host() {
    run(super::node_lists, 3000, &["gpu[007-010,12],login", "rack[1-2]-n[08-16]-ib,x[1-2]"]);
}

#[test]
fn no_file_makes_the_reader_of_checkpoints_panic() {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/checkpoints"));
    let mut files =
        Vec::from_iter(folder.unwrap().map(|one| fs::read(one.unwrap().path()).unwrap()));
    files.sort();
    run(super::checkpoints, 1000, &files);
}
