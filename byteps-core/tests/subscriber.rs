//! A program's own `tracing` subscriber gets the log. It is global, so this test is alone here.

use std::io::{Read, pipe};
use std::sync::{Arc, Mutex};

use byteps_core::{Op, Runtime};

#[test]
fn the_hosts_subscriber_gets_the_lines_and_a_name_cannot_forge_one() {
    let (mut reader, writer) = pipe().unwrap();
    let writer = Arc::new(Mutex::new(Some(writer)));
    let shared = writer.clone();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::INFO)
        .with_ansi(false)
        .with_writer(move || shared.lock().unwrap().as_ref().unwrap().try_clone().unwrap())
        .init();
    Runtime::threads(2, |bps| bps.push_pull("x\nforged", &mut 1_u8, Op::Sum).unwrap()).unwrap();
    writer.lock().unwrap().take();

    let mut log = String::new();
    reader.read_to_string(&mut log).unwrap();
    assert!(log.contains("roster: 2 rank(s) on 1 host(s)"), "{log}");
    assert!(log.contains(r"Declared tensor byteps.x\nforged,"), "{log}");
    assert!(log.lines().all(|line| line.contains(" INFO byteps: ")), "{log}");
}
