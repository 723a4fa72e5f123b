//! Logging. Lines go to the program's `tracing` subscriber if it has one, and otherwise to standard
//! error at `BYTEPS_LOG_LEVEL`. byteps installs no subscriber, so the program can still install its
//! own.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;

use crate::reentry;

pub(crate) const LEVEL_VARIABLE: &str = "BYTEPS_LOG_LEVEL";
pub(crate) const HIDE_TIME_VARIABLE: &str = "BYTEPS_LOG_HIDE_TIME";
pub(crate) const LEVELS: &str = "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL";

/// How often a process that waits for others to join says so.
pub(crate) const REMINDER_PERIOD: Duration = Duration::from_secs(10);

/// Parses the value of an environment variable that turns something on or off.
pub(crate) fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" => Some(true),
        "0" | "false" | "off" => Some(false),
        _ => None,
    }
}

/// Parses the value of `BYTEPS_LOG_LEVEL`.
pub(crate) fn parse_level(text: &str) -> Option<LevelFilter> {
    Some(match text.trim().to_ascii_uppercase().as_str() {
        "TRACE" => LevelFilter::TRACE,
        "DEBUG" => LevelFilter::DEBUG,
        "INFO" => LevelFilter::INFO,
        "WARNING" | "WARN" => LevelFilter::WARN,
        "ERROR" => LevelFilter::ERROR,
        // byteps logs nothing at FATAL, since it returns an error for whatever ends a job.
        "FATAL" => LevelFilter::OFF,
        _ => return None,
    })
}

/// Whether a log line of this level goes to standard error. It does if `BYTEPS_LOG_LEVEL` allows
/// the level, and the program has no `tracing` subscriber.
#[inline]
pub(crate) fn wants_stderr(level: Level) -> bool {
    static LIMIT: LazyLock<LevelFilter> = LazyLock::new(|| {
        let text = std::env::var(LEVEL_VARIABLE).unwrap_or_default();
        parse_level(&text).unwrap_or(LevelFilter::WARN)
    });
    level <= *LIMIT && tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>())
}

/// Writes a line to standard error in one call, so that the lines of several ranks do not mix.
#[cold]
pub(crate) fn to_stderr(level: Level, text: fmt::Arguments<'_>) {
    let level = if level == Level::WARN { "WARNING" } else { level.as_str() };
    let line = format!("{}[byteps {level}] {text}\n", timestamp());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Returns the time in UTC followed by a space, or nothing if `BYTEPS_LOG_HIDE_TIME` is on.
fn timestamp() -> String {
    static IS_HIDDEN: LazyLock<bool> = LazyLock::new(|| {
        std::env::var(HIDE_TIME_VARIABLE).is_ok_and(|text| parse_switch(text.trim()) == Some(true))
    });
    if *IS_HIDDEN {
        return String::new();
    }
    // The formatter panics if the clock is set to before 1970.
    format!("{} ", humantime::format_rfc3339_micros(SystemTime::now().max(UNIX_EPOCH)))
}

/// Runs `call`, which may enter the program's `tracing` subscriber. If the subscriber panics, as it
/// may when it prints to a closed pipe, the line is lost and nothing else is harmed.
#[inline]
pub(crate) fn call_subscriber<R: Default>(call: impl FnOnce() -> R) -> R {
    if LevelFilter::current() == LevelFilter::OFF {
        return R::default();
    }
    reentry::forbid(|| catch_unwind(AssertUnwindSafe(call)).unwrap_or_default())
}

/// Whether a log line of this level would be written anywhere.
macro_rules! enabled {
    ($level:ident) => {
        $crate::log::call_subscriber(|| tracing::enabled!(target: "byteps", tracing::Level::$level))
            || $crate::log::wants_stderr(tracing::Level::$level)
    };
}

/// Logs a line at this level, to the program's `tracing` subscriber or else to standard error.
macro_rules! line_at {
    ($level:ident, $($text:tt)*) => {
        if $crate::log::wants_stderr(tracing::Level::$level) {
            $crate::log::to_stderr(tracing::Level::$level, format_args!($($text)*))
        } else {
            $crate::log::call_subscriber(|| {
                tracing::event!(target: "byteps", tracing::Level::$level, "{}", format_args!($($text)*))
            })
        }
    };
}

macro_rules! error { ($($text:tt)*) => { $crate::log::line_at!(ERROR, $($text)*) } }
macro_rules! warning { ($($text:tt)*) => { $crate::log::line_at!(WARN, $($text)*) } }
macro_rules! info { ($($text:tt)*) => { $crate::log::line_at!(INFO, $($text)*) } }
macro_rules! debug { ($($text:tt)*) => { $crate::log::line_at!(DEBUG, $($text)*) } }
macro_rules! trace { ($($text:tt)*) => { $crate::log::line_at!(TRACE, $($text)*) } }
pub(crate) use {debug, enabled, error, info, line_at, trace, warning};

/// Text from a user or a peer. It is displayed with its control characters escaped, so that it
/// cannot forge a log line.
pub(crate) struct Text<'a>(pub &'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in self.0.chars() {
            if c.is_control() {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}
