//! The priority queue in which work waits, at each step of an operation.

use std::cmp::{Ordering, Reverse};
use std::collections::{BinaryHeap, VecDeque};

/// A queue that gives out tasks of higher priority first, and among equals the oldest first.
pub(crate) struct Queue<T> {
    /// The tasks that were pushed in the order in which they will be popped. Most tasks are, and
    /// they need no sorting.
    in_order: VecDeque<QueueEntry<T>>,
    /// The tasks that, when pushed, had to go before the last task of `in_order`.
    heap: BinaryHeap<QueueEntry<T>>,
    /// How many tasks have been pushed, which gives each its age.
    pushed: u64,
}

struct QueueEntry<T> {
    /// The sort key, greatest first: the priority, whether `push_ahead` added the task, and its
    /// age.
    order: (i32, bool, Reverse<u64>),
    task: T,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { in_order: VecDeque::new(), heap: BinaryHeap::new(), pushed: 0 }
    }

    pub fn push(&mut self, priority: i32, task: T) {
        self.insert(priority, false, task);
    }

    /// Adds a task that goes before all that `push` has added, or will add, with the same priority.
    pub fn push_ahead(&mut self, priority: i32, task: T) {
        self.insert(priority, true, task);
    }

    fn insert(&mut self, priority: i32, is_ahead: bool, task: T) {
        self.pushed += 1;
        let entry = QueueEntry { order: (priority, is_ahead, Reverse(self.pushed)), task };
        match self.in_order.back() {
            Some(last) if entry > *last => self.heap.push(entry),
            _ => self.in_order.push_back(entry),
        }
    }

    /// Whether the next task to be popped is in `in_order`, and not in `heap`.
    fn is_first_in_order(&self) -> bool {
        self.in_order.front() > self.heap.peek()
    }

    pub fn pop(&mut self) -> Option<T> {
        let entry =
            if self.is_first_in_order() { self.in_order.pop_front() } else { self.heap.pop() };
        entry.map(|entry| entry.task)
    }

    pub fn first(&self) -> Option<&T> {
        self.in_order.front().max(self.heap.peek()).map(|entry| &entry.task)
    }

    /// Calls `work` on the first task, which stays in the queue. Returns `None` if the queue is
    /// empty.
    pub fn with_first<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if self.is_first_in_order() {
            return self.in_order.front_mut().map(|entry| work(&mut entry.task));
        }
        self.heap.peek_mut().map(|mut entry| work(&mut entry.task))
    }
}

impl<T> Ord for QueueEntry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.order.cmp(&other.order)
    }
}

impl<T> PartialOrd for QueueEntry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for QueueEntry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl<T> Eq for QueueEntry<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_a_stable_sort() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut queue = Queue::new();
        let mut sorted = Vec::new();
        for task in 0..5000 {
            if rng.bool() {
                let (priority, is_ahead) = (rng.i32(-2..2), rng.bool());
                queue.insert(priority, is_ahead, task);
                sorted.push((Reverse((priority, is_ahead)), task));
                sorted.sort();
            } else {
                let next = (!sorted.is_empty()).then(|| sorted.remove(0).1);
                assert_eq!((queue.first().copied(), queue.with_first(|task| *task)), (next, next));
                assert_eq!(queue.pop(), next);
            }
        }
    }
}
