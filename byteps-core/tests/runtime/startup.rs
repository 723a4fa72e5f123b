//! Jobs that cannot form say why.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use byteps_core::{Config, Error, ErrorKind, Result, Runtime, Scheduler};

use crate::job::scheduler;
use crate::verdicts::assert_says;

fn start_all(configs: Vec<Config>) -> Vec<Result<()>> {
    let start = |config| thread::spawn(|| Runtime::start(config)?.barrier());
    let threads: Vec<_> = configs.into_iter().map(start).collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

fn refusal(config: Config) -> Error {
    Runtime::start(config).unwrap_err()
}

#[test]
fn conflicts_name_the_values() {
    type Odd = fn(Config) -> Config;
    let conflicts: [(Odd, &[&str]); 5] = [
        (
            |config| config.rank(1, 3).min_compress_bytes(7),
            &["BYTEPS_MIN_COMPRESS_BYTES", "7", "65536"],
        ),
        (|config| config.rank(0, 3), &["two processes claim rank 0"]),
        (|config| config.rank(1, 4), &["BYTEPS_SIZE=4", "has 3"]),
        (|config| config.rank(1, 3).servers(2), &["BYTEPS_NUM_SERVERS=2", "has 0"]),
        (
            |config| config.rank(1, 3).partition_bytes(4096),
            &["BYTEPS_PARTITION_BYTES", "=4096", "no BYTEPS_PARTITION_BYTES"],
        ),
    ];
    for (odd, facts) in conflicts {
        let (_scheduler, config) = scheduler(Config::new().size(3));
        for result in start_all(vec![config.clone().rank(0, 3), odd(config)]) {
            assert_says(&result.unwrap_err(), ErrorKind::Startup, facts);
        }
    }
}

#[test]
fn those_who_never_come_are_named() {
    let config = Config::new().size(3).servers(1).startup_timeout(Duration::from_millis(300));
    let (_scheduler, config) = scheduler(config);
    assert_says(
        &refusal(config.rank(1, 3)),
        ErrorKind::Startup,
        &["rank 0, rank 2, server 0 to join"],
    );
}

#[test]
fn strangers_do_not_disturb_a_job() {
    let (scheduler, config) = scheduler(Config::new().size(2).token("ours"));
    let junk: [&[u8]; 4] = [b"", b"GET / HTTP/1.1\r\n\r\n", &[255; 64], &[3, 0, 0, 0, 9, 9, 9]];
    let _connections = junk.map(|bytes| {
        let mut stream = TcpStream::connect(scheduler.address()).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    });
    assert_says(
        &refusal(config.clone().rank(0, 2).token("theirs")),
        ErrorKind::Startup,
        &["another job"],
    );
    assert_eq!(start_all(vec![config.clone().rank(0, 2), config.rank(1, 2)]), [Ok(()), Ok(())]);
    assert_eq!(scheduler.wait(), Ok(()));
}

#[test]
fn a_port_that_another_program_holds_is_named() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = other.local_addr().unwrap().to_string();
    let config = Config::new().rank(0, 2).coordinator(&address);
    assert_says(&Scheduler::start(&config).unwrap_err(), ErrorKind::System, &[&address, "in use"]);
    let error = refusal(config.heartbeat_timeout(Duration::from_millis(200)));
    assert_says(&error, ErrorKind::Startup, &[&address, "another program"]);
}

#[test]
fn bad_settings_name_their_variable() {
    let config = Config::new;
    for (config, variable) in [
        (config().rank(4, 4), "BYTEPS_RANK is 4"),
        (config().rank(0, 0), "BYTEPS_SIZE is 0"),
        (config().size(2), "BYTEPS_RANK is not set"),
        (config().rank(0, 2), "BYTEPS_COORDINATOR"),
        (config().rank(0, 2).coordinator("no-port"), "BYTEPS_COORDINATOR is \"no-port\""),
        (config().partition_bytes(0), "BYTEPS_PARTITION_BYTES is 0"),
        (config().scheduling_credit(0), "BYTEPS_SCHEDULING_CREDIT is 0"),
        (config().heartbeat_timeout(Duration::MAX), "BYTEPS_HEARTBEAT_TIMEOUT"),
        (config().stall_warning(Duration::ZERO), "BYTEPS_STALL_WARNING is 0"),
        (config().port_range(0..=9), "BYTEPS_PORT_RANGE is 0"),
    ] {
        assert_says(&refusal(config), ErrorKind::Config, &[variable]);
    }
    assert_says(&Runtime::threads(0, drop).unwrap_err(), ErrorKind::Config, &["is 0"]);
}

#[test]
fn a_config_can_be_logged_without_its_token() {
    let shown = format!("{:?}", Config::new().size(7).token("open sesame"));
    assert!(shown.contains("size: Some(7)") && !shown.contains("sesame"), "{shown}");
}

#[test]
fn a_start_that_fails_says_that_the_job_has_ended() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = Config::new().rank(1, 2).token("t").startup_timeout(Duration::from_millis(200));
    let address = holder.local_addr().unwrap().to_string();
    let error = Runtime::start(config.coordinator(address)).unwrap_err();
    assert!(error.job_has_ended(), "{error}");
}
