//! Checks the memory orderings of the rings, the cursors and the asleep flag, with the loom model
//! checker.
//!
//! The three files that hold them are compiled here a second time, unchanged, and run on zeroed
//! memory of the real layout. Only their `AtomicU64`, `fence` and `Span` are this module's, which
//! report every access to loom by its address. Loom tries the interleavings in a fixed order, lets
//! a load see any value that its ordering allows, and fails on a data race or a deadlock.

#[path = "control_block.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
mod control_block;
#[path = "eager_ring.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
mod eager_ring;
#[path = "signal_ring.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
mod signal_ring;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::sync::atomic::{self, fence};
use loom::sync::{Condvar, Mutex};

use self::control_block::{ControlBlock, Cursor, wake_sleepers};
use self::eager_ring::EagerRing;
use crate::tensor;
use crate::tensor::mapping::Mapping;

const RANKS: usize = 2;

/// Loom's objects, each of which stands for the address that first asks for one. They are made
/// before the ranks start, because loom counts the making of an object as a write to it.
struct Shadows<T> {
    objects: Vec<Rc<T>>,
    addresses: Vec<usize>,
}

impl<T> Shadows<T> {
    fn new(count: usize, make: fn() -> T) -> Self {
        Self { objects: (0..count).map(|_| Rc::new(make())).collect(), addresses: Vec::new() }
    }

    fn at(&mut self, address: usize) -> Rc<T> {
        let index =
            self.addresses.iter().position(|&known| known == address).unwrap_or_else(|| {
                self.addresses.push(address);
                self.addresses.len() - 1
            });
        self.objects[index].clone()
    }
}

// Loom runs all its threads on the thread of the test.
thread_local! {
    static ATOMICS: RefCell<Option<Shadows<atomic::AtomicU64>>> = const { RefCell::new(None) };
    static DATA: RefCell<Option<Shadows<loom::cell::UnsafeCell<()>>>> = const { RefCell::new(None) };
}

/// Takes the room of an atomic. Its value lies in its shadow.
#[repr(transparent)]
struct AtomicU64(u64);

impl AtomicU64 {
    /// # Safety
    /// `word` must be aligned, and alive for `'a`.
    unsafe fn from_ptr<'a>(word: *mut u64) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*word.cast() }
    }

    fn shadow(&self) -> Rc<atomic::AtomicU64> {
        ATOMICS.with_borrow_mut(|all| all.as_mut().unwrap().at(std::ptr::from_ref(self).addr()))
    }

    fn load(&self, order: Ordering) -> u64 {
        self.shadow().load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.shadow().store(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.shadow().swap(value, order)
    }
}

/// A span whose copies loom checks for data races.
#[derive(Clone, Copy)]
pub(crate) struct Span(tensor::Span);

impl Span {
    fn start(self) -> *mut u8 {
        self.0.start()
    }

    fn len(self) -> usize {
        self.0.len()
    }

    fn slice(self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    fn shadow(self) -> Rc<loom::cell::UnsafeCell<()>> {
        DATA.with_borrow_mut(|all| all.as_mut().unwrap().at(self.start().addr()))
    }

    /// # Safety
    /// Both spans must be alive.
    unsafe fn copy_from(self, source: Self) {
        source.shadow().with(|_| ());
        self.shadow().with_mut(|_| ());
        // SAFETY: the caller's promise, and loom runs one thread at a time.
        unsafe { self.0.copy_from(source.0) }
    }
}

#[derive(Default)]
struct ModelDoorbell {
    has_rung: Mutex<bool>,
    rung: Condvar,
}

/// The shared memory of two ranks, and each one's private word.
struct ModelHost {
    blocks: Mapping,
    eager_memory: Mapping,
    words: Mapping,
    doorbells: [ModelDoorbell; RANKS],
}

impl ModelHost {
    fn block(&self, rank: usize) -> &ControlBlock {
        // SAFETY: the mapping is page-aligned and holds a block for each rank, for which zeros are
        // valid.
        unsafe { &*self.blocks.span().start().cast::<ControlBlock>().add(rank) }
    }

    fn eager_ring(&self) -> EagerRing {
        // SAFETY: the mapping has the ring's size and no other use, and outlives both ranks.
        unsafe { EagerRing::new(Span(self.eager_memory.span()), RANKS) }
    }

    /// Word 0 and word 1 are the ranks' own. Word 2 plays a slot of the staging ring.
    fn word(&self, index: usize) -> Span {
        Span(self.words.span()).slice(8 * index..8 * index + 8)
    }

    /// Puts `value` in the rank's own word, and returns that.
    fn tensor(&self, rank: usize, value: u64) -> Span {
        // SAFETY: the word is aligned, and only this rank uses it.
        unsafe { self.word(rank).start().cast::<u64>().write(value) };
        self.word(rank)
    }

    fn copy_in(&self, rank: usize, slot: Span, value: u64) {
        // SAFETY: all spans lie in the host's mappings.
        unsafe { slot.copy_from(self.tensor(rank, value)) }
    }

    fn copy_out(&self, rank: usize, slot: Span) -> u64 {
        // SAFETY: all spans lie in the host's mappings, and only this rank uses its aligned word.
        unsafe {
            self.word(rank).copy_from(slot);
            self.word(rank).start().cast::<u64>().read()
        }
    }

    fn wake(&self, rank: usize) {
        let ring = |rank: usize| {
            *self.doorbells[rank].has_rung.lock().unwrap() = true;
            self.doorbells[rank].rung.notify_one();
        };
        wake_sleepers([rank].into_iter(), |rank| self.block(rank), ring);
    }

    /// Waits as a driver does: it says that it sleeps, looks once more, and sleeps until its
    /// doorbell rings.
    fn wait_for<R>(&self, rank: usize, mut look: impl FnMut() -> Option<R>) -> R {
        loop {
            self.block(rank).set_asleep(true);
            if let Some(found) = look() {
                return found;
            }
            let mut has_rung = self.doorbells[rank].has_rung.lock().unwrap();
            while !std::mem::take(&mut *has_rung) {
                has_rung = self.doorbells[rank].rung.wait(has_rung).unwrap();
            }
        }
    }

    fn wait_until(&self, rank: usize, is_true: impl Fn() -> bool) {
        self.wait_for(rank, || is_true().then_some(()));
    }
}

/// Runs rank 0 and rank 1 in every interleaving that has at most three preemptions.
fn check(rank_0: fn(&ModelHost), rank_1: fn(&ModelHost)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        ATOMICS.set(Some(Shadows::new(12, || atomic::AtomicU64::new(0))));
        DATA.set(Some(Shadows::new(3, || loom::cell::UnsafeCell::new(()))));
        let host = Rc::new(ModelHost {
            blocks: Mapping::private(RANKS * size_of::<ControlBlock>()).unwrap(),
            eager_memory: Mapping::private(EagerRing::bytes(RANKS)).unwrap(),
            words: Mapping::private(3 * 8).unwrap(),
            doorbells: Default::default(),
        });
        let same_host = host.clone();
        let other = loom::thread::spawn(move || rank_1(&same_host));
        rank_0(&host);
        other.join().unwrap();
    });
}

// The counts are the callers', so the two tests of rings skip to where it matters: the last message
// before a receipt, and the message that reuses its slot one lap later.

#[test]
fn a_signal_arrives_whole_and_is_overwritten_only_after_its_receipt() {
    const FIRST: u64 = signal_ring::SIGNALS_PER_RECEIPT - 1;
    const NEXT_LAP: u64 = FIRST + signal_ring::SLOTS;
    let writer = |host: &ModelHost| {
        let ring = &host.block(0).to_leader;
        for mut count in [FIRST, NEXT_LAP] {
            if !ring.has_room(count) {
                host.wait_until(0, || ring.has_room(count));
            }
            let words = [count; 7];
            ring.write(&mut count, words);
            host.wake(1);
        }
    };
    let reader = |host: &ModelHost| {
        for count in [FIRST, NEXT_LAP] {
            let signal = host.wait_for(1, || host.block(0).to_leader.read(&mut count.clone()));
            assert_eq!(signal, ([count; 7], true));
            host.wake(0);
        }
    };
    check(writer, reader);
}

#[test]
fn an_eager_message_arrives_whole_and_is_overwritten_only_after_its_receipt() {
    const FIRST: u64 = eager_ring::MESSAGES_PER_RECEIPT - 1;
    const NEXT_LAP: u64 = FIRST + eager_ring::SLOTS;
    let writer = |host: &ModelHost| {
        let ring = host.eager_ring();
        for count in [FIRST, NEXT_LAP] {
            if count >= ring.write_limit(1) {
                host.wait_until(0, || count < ring.write_limit(1));
            }
            // SAFETY: this is the only writer, the reader has room, and the tensor is this rank's.
            unsafe {
                let data = host.tensor(0, count);
                ring.write(&mut count.clone(), [count; 5], data.len(), |room| room.copy_from(data));
            }
            host.wake(1);
        }
    };
    let reader = |host: &ModelHost| {
        let ring = host.eager_ring();
        for mut count in [FIRST, NEXT_LAP] {
            assert_eq!(host.wait_for(1, || ring.peek(count)), [count; 5]);
            assert_eq!(host.copy_out(1, ring.data(count, 8)), count);
            assert!(ring.finish(1, &mut count));
            host.wake(0);
        }
    };
    check(writer, reader);
}

/// One piece takes the steps of an exchange, and then the carrier uses its slot again.
#[test]
fn the_cursors_pass_a_slot_between_ranks_that_sleep() {
    let carrier = |host: &ModelHost| {
        host.wait_until(0, || host.block(1).cursor(Cursor::Staged) >= 1);
        host.copy_in(0, host.word(2), host.copy_out(0, host.word(2)) + 2);
        host.block(0).advance(Cursor::Carried, 1);
        host.wake(1);
        host.wait_until(0, || host.block(1).cursor(Cursor::Drained) >= 1);
        host.copy_in(0, host.word(2), 0);
    };
    let neighbour = |host: &ModelHost| {
        host.copy_in(1, host.word(2), 40);
        host.block(1).advance(Cursor::Staged, 1);
        host.wake(0);
        host.wait_until(1, || host.block(0).cursor(Cursor::Carried) >= 1);
        assert_eq!(host.copy_out(1, host.word(2)), 42);
        host.block(1).advance(Cursor::Drained, 1);
        host.wake(0);
    };
    check(carrier, neighbour);
}
