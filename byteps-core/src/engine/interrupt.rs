//! Lets a thread that is blocked in byteps look up now and then, as Python must to see Ctrl-C.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

pub(super) const PERIOD: Duration = Duration::from_millis(100);

thread_local!(static GLANCE: Cell<Option<Rc<dyn Fn()>>> = const { Cell::new(None) });

/// Runs `work`, whose waits call `glance` ten times a second while nothing moves. It may call byteps,
/// and ends a wait by aborting the job. It must not unwind.
pub fn with_interrupt_hook<R>(glance: impl Fn() + 'static, work: impl FnOnce() -> R) -> R {
    let _outer = Restore(GLANCE.replace(Some(Rc::new(glance))));
    work()
}

struct Restore(Option<Rc<dyn Fn()>>);

impl Drop for Restore {
    fn drop(&mut self) {
        GLANCE.set(self.0.take());
    }
}

/// The waits of an exit handler come after the thread's variables are gone.
fn take() -> Option<Rc<dyn Fn()>> {
    GLANCE.try_with(Cell::take).ok().flatten()
}

pub(super) fn is_wanted() -> bool {
    take().map(|glance| GLANCE.set(Some(glance))).is_some()
}

/// The caller must not be driving. The glance's own waits have none.
pub(super) fn look_up() {
    let Some(glance) = take() else { return };
    // A wait that unwound would leave the engine with a borrowed tensor.
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| glance())).is_ok() {
        GLANCE.set(Some(glance));
    }
}
