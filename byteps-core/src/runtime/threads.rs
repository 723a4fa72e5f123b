//! Several ranks as threads of one process.

use std::panic::resume_unwind;
use std::thread;

use super::handle::Runtime;
use super::scheduler::Scheduler;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::sys::sockets;

/// The size of a rank's stack. A main thread usually has as much, and a rank's code may rely on
/// that.
const STACK_BYTES: usize = 8 << 20;

impl Runtime {
    /// Runs a job of `size` ranks, each as a thread that calls `work`, and returns their results in
    /// order of rank. It needs no launcher, and takes only timeouts and tuning from the
    /// environment. If a rank panics, the others get a verdict, and then this call panics too.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if `size` or an environment variable is not valid, and
    /// otherwise as for [`start`](Self::start). An error inside `work` is part of that rank's
    /// result.
    pub fn threads<R: Send>(size: usize, work: impl Fn(Runtime) -> R + Sync) -> Result<Vec<R>> {
        Self::threads_with(size, |_, config| config, work)
    }

    /// Like [`threads`](Self::threads), where `configure` can change each rank's settings.
    ///
    /// # Errors
    /// As for `threads`, and [`Config`](crate::ErrorKind::Config) if `configure` returns a setting
    /// that is not valid.
    pub fn threads_with<R: Send>(
        size: usize,
        configure: impl Fn(usize, Config) -> Config,
        work: impl Fn(Runtime) -> R + Sync,
    ) -> Result<Vec<R>> {
        let token = sockets::random().map_err(Error::system("draw a token"))?;
        let job = Config::tuning_from_env()?.size(size).token(token.to_string());
        let scheduler = Scheduler::start(&job.clone().coordinator("127.0.0.1:0"))?;
        let job = job.coordinator(scheduler.address().to_string());
        let configs = (0..size).map(|rank| configure(rank, job.clone().rank(rank, size)));
        let configs = configs.map(|config| config.check().map(|()| config));
        let configs = configs.collect::<Result<Vec<_>>>()?;

        // A rank that cannot start ends the job, so that the others do not wait for it.
        let abort_with = |error: Error| {
            scheduler.abort(None, &error.to_string());
            error
        };
        let run = |config| {
            let runtime = Self::start(config).map_err(abort_with)?;
            let result = work(runtime.clone());
            // Shut the rank down explicitly: `result` may hold a clone of the runtime, which would
            // otherwise keep the other ranks waiting.
            runtime.downgrade().end(None);
            Ok(result)
        };
        let mut joined = thread::scope(|scope| {
            let spawn = |(rank, config)| {
                let thread = thread::Builder::new().name(format!("rank {rank}"));
                let thread = thread.stack_size(STACK_BYTES).spawn_scoped(scope, || run(config));
                thread.map_err(Error::system("start a rank's thread")).map_err(abort_with)
            };
            let threads = configs.into_iter().enumerate().map(spawn).collect::<Result<Vec<_>>>()?;
            Ok(threads.into_iter().map(|thread| thread.join()).collect::<Vec<_>>())
        })?;
        // Other ranks may have panicked because of the verdict. The panic to pass on is that of the
        // rank which the verdict blames.
        let culprit = scheduler.verdict().and_then(|verdict| verdict.culprit());
        if let Some(culprit) = culprit.filter(|&rank| joined[rank].is_err()) {
            joined.swap(0, culprit);
        }
        joined.into_iter().map(|rank| rank.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    }
}
