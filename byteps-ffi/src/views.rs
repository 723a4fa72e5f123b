//! The calls of a program whose job survives losses.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use byteps::Error;

use crate::arguments::{checked, index};
use crate::job::{move_to, runtime};
use crate::status::{number_of, status_of};

/// One change of the job's members. The counts of processes include servers.
#[repr(C)]
pub struct byteps_view_change {
    /// How many ranks the job has after the change.
    pub ranks: c_int,
    /// How many processes died, froze or were cut off.
    pub lost: c_int,
    /// How many processes left after a signal.
    pub left: c_int,
    /// How many processes were taken in.
    pub joined: c_int,
    /// A line that names those processes and the cause. It lasts until this thread's next call of
    /// byteps_change_of_view.
    pub description: *const c_char,
}

thread_local!(static DESCRIPTION: RefCell<CString> = RefCell::default());

/// Waits for the job's next view, or set of members, and makes all later calls use it. Call it after
/// the status BYTEPS_VIEW_CHANGED. This rank's number and the number of ranks may change. Stores
/// carry over, and groups do not. An operation of the old view may have succeeded on some ranks and failed
/// on others, so the ranks must agree on where to go on.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_next_view() -> c_int {
    status_of(|| runtime()?.next_view().map(move_to))
}

/// Takes in the processes that wait to join, and makes all later calls use the view that has them.
/// While the job has fewer ranks than its minimum, it waits for more. All ranks must call it at the
/// same point, with no operation under way, and a joiner must call it first of all.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_admit_joiners() -> c_int {
    status_of(|| runtime()?.admit_joiners().map(move_to))
}

/// 1 if this process came to a job that was already running, and else 0; or -1 on an error.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_is_joiner() -> c_int {
    number_of(|| Ok(runtime()?.is_joiner().into()))
}

/// The number of the view that the calls use; or -1 on an error. A job starts with view 0.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_view_number() -> c_int {
    number_of(|| Ok(runtime()?.view_number() as usize))
}

/// Writes the change that led to the view with this number to `change`. The status is BYTEPS_INPUT if
/// this process has seen no such change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_change_of_view(
    view: c_int,
    change: *mut byteps_view_change,
) -> c_int {
    status_of(|| {
        let (view, change) = (index("view", view)? as u32, checked("change", change)?);
        let changes = runtime()?.changes_since(view.saturating_sub(1));
        let found = changes.first().filter(|first| first.view == view).ok_or_else(|| {
            Error::input(format_args!("this process has seen no change that led to view {view}"))
        })?;
        DESCRIPTION.set(CString::new(found.to_string()).unwrap_or_default());
        let described = byteps_view_change {
            ranks: found.ranks as c_int,
            lost: found.lost.len() as c_int,
            left: found.left.len() as c_int,
            joined: found.joined.len() as c_int,
            description: DESCRIPTION.with_borrow(|text| text.as_ptr()),
        };
        // SAFETY: the header requires a pointer that is not null to point to such a structure.
        unsafe { change.write(described) };
        Ok(())
    })
}
