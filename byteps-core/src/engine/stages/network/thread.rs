//! A lane on a thread of its own, which trades chunks with the engine in batches.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use mio::{Events, Poll, Registry};

use super::lane::{InFlightChunk, Lane, LaneUpdate};
use crate::engine::tokens::{DOORBELL, watch};
use crate::lock;
use crate::net::Links;
use crate::shm::segment::Doorbell;
use crate::wire::fault::Fault;

pub(super) struct LaneThread {
    shared: Arc<LaneChannel>,
    unsent: Vec<Letter>,
    thread: Option<JoinHandle<()>>,
}

enum Letter {
    Push(InFlightChunk),
    Attach(Links),
}

struct LaneChannel {
    to_lane: Mailbox<Letter>,
    to_engine: Mailbox<LaneUpdate>,
    fault: Mutex<Option<Fault>>,
    must_stop: AtomicBool,
}

struct Mailbox<T> {
    letters: Mutex<Vec<T>>,
    is_flagged: AtomicBool,
    doorbell: Doorbell,
}

impl<T> Mailbox<T> {
    fn new(reader: &Registry) -> io::Result<Self> {
        let doorbell = Doorbell::new()?;
        watch(reader, &doorbell, DOORBELL)?;
        Ok(Self { letters: Mutex::default(), is_flagged: AtomicBool::new(false), doorbell })
    }

    /// Rings only if the reader has seen everything before.
    fn post(&self, more: &mut Vec<T>) {
        let mut letters = lock(&self.letters);
        letters.append(more);
        let was_flagged = self.is_flagged.swap(true, Release);
        drop(letters);
        if !was_flagged {
            self.doorbell.ring();
        }
    }

    /// Returns whether anything was posted, if only an empty batch.
    fn collect(&self, into: &mut Vec<T>) -> bool {
        let is_flagged = self.is_flagged.load(Acquire);
        if is_flagged {
            let mut letters = lock(&self.letters);
            self.is_flagged.store(false, Release);
            into.append(&mut letters);
        }
        is_flagged
    }
}

impl LaneThread {
    pub fn spawn(mut lane: Lane, mut poll: Poll, engine: &Registry) -> io::Result<Self> {
        let shared = Arc::new(LaneChannel {
            to_lane: Mailbox::new(poll.registry())?,
            to_engine: Mailbox::new(engine)?,
            fault: Mutex::default(),
            must_stop: AtomicBool::new(false),
        });
        let theirs = shared.clone();
        let live = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| theirs.drive(&mut lane, &mut poll)));
            *lock(&theirs.fault) = outcome.unwrap_or_else(|_| Err(Fault::bug())).err();
            theirs.to_engine.post(&mut Vec::new());
            // The sockets stay open until the verdict, so that peers get no second story.
            while !theirs.must_stop.load(Acquire) {
                std::thread::park();
            }
        };
        let thread = Builder::new().name("byteps-lane".into()).spawn(live)?;
        Ok(Self { shared, unsent: Vec::new(), thread: Some(thread) })
    }

    pub fn push(&mut self, flight: InFlightChunk) {
        self.unsent.push(Letter::Push(flight));
    }

    pub fn attach(&mut self, sockets: Links) {
        self.unsent.push(Letter::Attach(sockets));
    }

    /// Hands over what was pushed, and collects what has happened.
    pub fn exchange(&mut self, progress: &mut Vec<LaneUpdate>) -> Result<(), Fault> {
        if !self.unsent.is_empty() {
            self.shared.to_lane.post(&mut self.unsent);
        }
        let has_news = self.shared.to_engine.collect(progress);
        has_news.then(|| lock(&self.shared.fault).take()).flatten().map_or(Ok(()), Err)
    }
}

impl LaneChannel {
    fn drive(&self, lane: &mut Lane, poll: &mut Poll) -> Result<(), Fault> {
        let (mut events, mut letters) = (Events::with_capacity(256), Vec::new());
        while !self.must_stop.load(Acquire) {
            self.to_lane.collect(&mut letters);
            letters.drain(..).try_for_each(|letter| match letter {
                Letter::Push(flight) => lane.push(flight),
                Letter::Attach(sockets) => lane.attach(sockets),
            })?;
            let worked = lane.take_turn(|_| {})?;
            if !lane.progress().is_empty() {
                self.to_engine.post(lane.progress());
            }
            // It can only be interrupted, and then there are no events.
            let _ = poll.poll(&mut events, worked.then_some(Duration::ZERO));
            events.iter().filter(|event| event.token() != DOORBELL).for_each(|e| lane.notify(e));
        }
        Ok(())
    }
}

/// Returns once the lane touches no tensor any more.
impl Drop for LaneThread {
    fn drop(&mut self) {
        self.shared.must_stop.store(true, Release);
        self.shared.to_lane.doorbell.ring();
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
