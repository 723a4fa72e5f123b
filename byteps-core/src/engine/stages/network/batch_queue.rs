//! The queue between the engine and a lane's thread. It wakes a reader that sleeps in epoll.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crossbeam_queue::ArrayQueue;
use mio::Registry;

use crate::engine::tokens::{DOORBELL, watch};
use crate::shm::segment::Doorbell;

/// An unbounded queue from one writer to one reader, which moves its items in batches.
///
/// The lists that hold the batches are used again, so that a busy queue allocates nothing. A
/// channel would allocate every few items, and could not wake a thread that waits for sockets too.
pub(super) struct BatchQueue<T> {
    /// The batch that the reader has yet to take. There is at most one, since the writer appends to
    /// an unread batch.
    unread: ArrayQueue<Vec<T>>,
    /// The lists that the reader has emptied, for the writer to reuse.
    spare: ArrayQueue<Vec<T>>,
    /// Whether the writer has woken the reader through `doorbell` since the reader's last
    /// `receive`.
    is_announced: AtomicBool,
    doorbell: Doorbell,
}

impl<T> BatchQueue<T> {
    /// Makes a queue that wakes the poll of `reader`, with the token `DOORBELL`.
    pub fn new(reader: &Registry) -> io::Result<Self> {
        let doorbell = Doorbell::new()?;
        watch(reader, &doorbell, DOORBELL)?;
        // There are two lists at most: the writer may fill one while the reader empties the other.
        Ok(Self {
            unread: ArrayQueue::new(2),
            spare: ArrayQueue::new(2),
            is_announced: AtomicBool::new(false),
            doorbell,
        })
    }

    /// Moves all `items` into the queue, and wakes the reader unless an earlier call's wake-up is
    /// still pending.
    pub fn send(&self, items: &mut Vec<T>) {
        let mut batch = self.unread.pop().or_else(|| self.spare.pop()).unwrap_or_default();
        batch.append(items);
        assert!(self.unread.push(batch).is_ok(), "a batch queue has one writer");
        // No wake-up is lost: `receive` clears `is_announced` before it looks for a batch, so a
        // reader that has just missed this batch is woken again.
        if !self.is_announced.swap(true, AcqRel) {
            self.wake_reader();
        }
    }

    /// Appends the queued items to `items`. Returns whether `send` has been called since the last
    /// `receive`, even with no items.
    pub fn receive(&self, items: &mut Vec<T>) -> bool {
        let has_news = self.is_announced.load(Acquire) && self.is_announced.swap(false, AcqRel);
        if has_news && let Some(mut batch) = self.unread.pop() {
            items.append(&mut batch);
            let _ = self.spare.push(batch);
        }
        has_news
    }

    pub fn wake_reader(&self) {
        self.doorbell.ring();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use mio::{Events, Poll};

    use super::*;

    #[test]
    fn a_reader_that_sleeps_between_batches_gets_every_item_in_order() {
        const ITEMS: usize = 100_000;
        let mut poll = Poll::new().unwrap();
        let queue = BatchQueue::new(poll.registry()).unwrap();
        let mut events = Events::with_capacity(4);
        let mut received = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..ITEMS).for_each(|item| queue.send(&mut vec![item])));
            while received.len() < ITEMS {
                poll.poll(&mut events, Some(Duration::from_secs(30))).unwrap();
                assert!(!events.is_empty(), "no wake-up after {} items", received.len());
                queue.receive(&mut received);
            }
        });
        assert!(received.into_iter().eq(0..ITEMS));
    }
}
