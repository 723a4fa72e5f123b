//! Protection domains and registered memory. All of the adapter's reads and writes go through here.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::devices::{Behaviour, Context};
use crate::sys::*;
use crate::{Object, refuse, require, violation};

const TIGHT_BYTES_MAX: usize = 4 << 20;

/// A remote key differs from its region's local key in this bit, so that a mix-up is caught.
const REMOTE_BIT: u32 = 1 << 31;

static REGISTRATIONS: AtomicU64 = AtomicU64::new(0);

pub struct Domain {
    pub context: Arc<Context>,
    /// Each region's addresses and access rights, by its local key.
    regions: Mutex<BTreeMap<u32, (Range<u64>, c_int)>>,
}

impl Object for Domain {
    type Public = ibv_pd;
}

struct Region {
    domain: Arc<Domain>,
}

impl Object for Region {
    type Public = ibv_mr;
}

impl Domain {
    /// Gives `work` the bytes of a range that must be registered under this local key, with this `access`.
    fn with_bytes(&self, range: ibv_sge, access: c_int, work: impl FnOnce(*mut u8)) {
        let regions = self.regions.lock().unwrap();
        let (region, rights) =
            regions.get(&range.lkey).unwrap_or_else(|| violation("an unknown key"));
        let end = range.addr + u64::from(range.length);
        require(region.start <= range.addr && end <= region.end, "a range outside its region");
        require(rights & access == access, "a missing access right");
        work(std::ptr::with_exposed_provenance_mut(range.addr as usize));
    }

    pub fn read(&self, ranges: &[ibv_sge]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &range in ranges {
            require(range.length > 0, "an empty range, which an adapter takes for 2 GiB");
            self.with_bytes(range, 0, |start| {
                // SAFETY: the range is registered, and so mapped.
                bytes.extend(unsafe { std::slice::from_raw_parts(start, range.length as usize) });
            });
        }
        bytes
    }

    pub fn write(&self, address: u64, remote_key: u32, bytes: &[u8]) {
        let range =
            ibv_sge { addr: address, length: bytes.len() as u32, lkey: remote_key ^ REMOTE_BIT };
        self.with_bytes(range, IBV_ACCESS_REMOTE_WRITE, |start| {
            // SAFETY: the range is registered for writing, and so mapped.
            unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) };
        });
    }
}

/// Whether all of the range is mapped so that a fork leaves this process its physical pages.
fn keeps_its_pages(range: Range<u64>) -> bool {
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut mapping = 0..0;
    let mut checked = range.start;
    for line in mappings.lines() {
        if let Some(flags) = line.strip_prefix("VmFlags:") {
            let is_safe = flags.split(' ').any(|flag| ["sh", "wf", "dc"].contains(&flag));
            if is_safe && mapping.contains(&checked) {
                checked = mapping.end;
            }
        } else if let Some((start, end)) =
            line.split(' ').next().and_then(|word| word.split_once('-'))
        {
            mapping =
                u64::from_str_radix(start, 16).unwrap()..u64::from_str_radix(end, 16).unwrap();
        }
    }
    checked >= range.end
}

#[unsafe(no_mangle)]
extern "C" fn simulated_registrations() -> u64 {
    REGISTRATIONS.load(Relaxed)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the context is open.
    let domain = Domain { context: unsafe { Context::of(context) }, regions: Mutex::default() };
    Arc::new(domain).export(ibv_pd { context })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int {
    // SAFETY: the domain is alive.
    unsafe { Domain::take_back(domain) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the domain is alive.
    let domain = unsafe { Domain::of(pd) };
    if domain.context.behaviour == Behaviour::Tight && length > TIGHT_BYTES_MAX {
        return refuse(libc::ENOMEM);
    }
    let start = addr.expose_provenance() as u64;
    let range = start..start + length as u64;
    require(keeps_its_pages(range.clone()), "registering memory that a fork copies on write");
    require(access != IBV_ACCESS_REMOTE_WRITE, "remote writing needs local writing too");
    let lkey = 1 + REGISTRATIONS.fetch_add(1, Relaxed) as u32;
    domain.regions.lock().unwrap().insert(lkey, (range, access));
    let public = ibv_mr { pd, addr, length, lkey, rkey: lkey ^ REMOTE_BIT, ..Default::default() };
    Arc::new(Region { domain }).export(public)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
    // SAFETY: the region is alive until it is taken back.
    let (key, Region { domain }) = unsafe { ((*region).lkey, Region::take_back(region)) };
    let (range, _) = domain.regions.lock().unwrap().remove(&key).unwrap();
    require(keeps_its_pages(range), "registered memory was unmapped or replaced");
    0
}
