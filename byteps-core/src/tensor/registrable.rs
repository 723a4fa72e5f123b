//! The memory that an RDMA adapter may read in place: shared buffers, the GPU's pinned pool and some of an
//! owner's buffers.
//!
//! A registration refers to physical pages. It would send stale bytes if the address got other pages, as when
//! memory is freed, or is copied on write after a fork. So only mappings that byteps has made itself are
//! *listed* here, and never a user's heap. A listing ends, with its registrations, before its mapping does.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::Advice;

use super::Span;
use super::mapping::{Mapping, page_bytes};
use crate::lock;

/// The id of the process that has called `enable`, or 0.
static USER: AtomicU32 = AtomicU32::new(0);

/// The listed mappings, by their addresses.
static LISTED: Mutex<BTreeMap<usize, Listed>> = Mutex::new(BTreeMap::new());

/// A mapping's registration with one adapter, which ends when this is dropped.
pub(crate) trait Registration: Send {
    /// The number by which the adapter knows the mapping.
    fn key(&self) -> u32;
}

struct Listed {
    span: Span,
    /// The mapping's registrations, each with its adapter's id.
    registrations: Vec<(usize, Box<dyn Registration>)>,
}

/// Has the mappings that this process makes from now on listed. A job over TCP never calls this.
pub(crate) fn enable() {
    let mut listed = lock(&LISTED);
    if USER.swap(std::process::id(), Relaxed) != std::process::id() {
        // What a forked child has inherited is its parent's.
        std::mem::forget(std::mem::take(&mut *listed));
    }
}

/// Whether this very process has called `enable`. A forked child has not, and so never takes the lock.
pub(crate) fn is_enabled() -> bool {
    let user = USER.load(Relaxed);
    user != 0 && user == std::process::id()
}

/// Returns the key of the listed mapping in which `part` lies, if there is one. The first time that an
/// `adapter` asks for a mapping, all of that is given to `register`.
pub(crate) fn key_for<E>(
    part: Span,
    adapter: usize,
    register: impl FnOnce(Span) -> Result<Box<dyn Registration>, E>,
) -> Result<Option<u32>, E> {
    let address = part.start().addr();
    let mut listed = lock(&LISTED);
    let found = listed.range_mut(..=address).next_back();
    let found = found.filter(|(start, one)| address - *start + part.len() <= one.span.len());
    let Some((_, Listed { span, registrations })) = found else { return Ok(None) };
    let (_, registration) = match registrations.iter().position(|(id, _)| *id == adapter) {
        Some(index) => &registrations[index],
        None => &*registrations.push_mut((adapter, register(*span)?)),
    };
    Ok(Some(registration.key()))
}

pub(crate) fn drop_registrations_of(adapter: usize) {
    if is_enabled() {
        for listed in lock(&LISTED).values_mut() {
            listed.registrations.retain(|(id, _)| *id != adapter);
        }
    }
}

/// Ends the listing of the mapping at `address`, if it has one. Call this before its pages are replaced.
pub(crate) fn unlist(address: usize) {
    if is_enabled() {
        // The registrations end under the lock, so that their adapter cannot be closed meanwhile.
        let mut listed = lock(&LISTED);
        drop(listed.remove(&address));
    }
}

/// A mapping that is listed for as long as it lives, if this process uses RDMA.
pub(crate) struct Pages(Mapping);

impl Pages {
    /// Maps at least `len` zeroed bytes for this process alone. If they are listed, a forked child sees zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        let mapping = Mapping::private(len.max(1).next_multiple_of(page_bytes()))?;
        let span = mapping.span();
        if !is_enabled() {
            return Ok(Self(mapping));
        }
        // SAFETY: the advice changes nothing in this process, and a forked child uses none of its buffers.
        unsafe { rustix::mm::madvise(span.start().cast(), span.len(), Advice::LinuxWipeOnFork)? };
        Ok(Self::from_mapping(mapping))
    }

    /// Maps `len` zeroed bytes, a whole number of pages, that a forked child can read too.
    pub fn visible_to_children(len: usize) -> io::Result<Self> {
        if is_enabled() {
            Mapping::inherited(len).map(Self::from_mapping)
        } else {
            Mapping::private(len).map(Self)
        }
    }

    /// Takes over a mapping that a fork does not copy on write, such as a shared one.
    pub fn from_mapping(mapping: Mapping) -> Self {
        if is_enabled() {
            let span = mapping.span();
            lock(&LISTED).insert(span.start().addr(), Listed { span, registrations: Vec::new() });
        }
        Self(mapping)
    }

    pub fn span(&self) -> Span {
        self.0.span()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        unlist(self.span().start().addr());
    }
}
