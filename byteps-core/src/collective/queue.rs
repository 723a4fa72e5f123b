//! The order of every stage: higher priority first, then older first.

use std::cmp::{Ordering, Reverse};
use std::collections::{BinaryHeap, VecDeque};

pub(crate) struct Queue<T> {
    /// Tasks that came in their order, as most do, and so cost nothing to sort.
    line: VecDeque<Entry<T>>,
    heap: BinaryHeap<Entry<T>>,
    pushed: u64,
}

struct Entry<T> {
    order: (i32, bool, Reverse<u64>),
    task: T,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { line: VecDeque::new(), heap: BinaryHeap::new(), pushed: 0 }
    }

    pub fn push(&mut self, priority: i32, task: T) {
        self.insert(priority, false, task);
    }

    /// Goes before all that `push` has added, or will add, with the same priority.
    pub fn push_ahead(&mut self, priority: i32, task: T) {
        self.insert(priority, true, task);
    }

    fn insert(&mut self, priority: i32, is_ahead: bool, task: T) {
        self.pushed += 1;
        let entry = Entry { order: (priority, is_ahead, Reverse(self.pushed)), task };
        match self.line.back() {
            Some(last) if entry > *last => self.heap.push(entry),
            _ => self.line.push_back(entry),
        }
    }

    fn is_line_first(&self) -> bool {
        self.line.front() > self.heap.peek()
    }

    pub fn pop(&mut self) -> Option<T> {
        let entry = if self.is_line_first() { self.line.pop_front() } else { self.heap.pop() };
        entry.map(|entry| entry.task)
    }

    pub fn first(&self) -> Option<&T> {
        self.line.front().max(self.heap.peek()).map(|entry| &entry.task)
    }

    /// Works on the first task, which keeps its place.
    pub fn with_first<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        match self.is_line_first() {
            true => self.line.front_mut().map(|entry| work(&mut entry.task)),
            false => self.heap.peek_mut().map(|mut entry| work(&mut entry.task)),
        }
    }
}

impl<T> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.order.cmp(&other.order)
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl<T> Eq for Entry<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_a_stable_sort() {
        let (mut rng, mut queue, mut plain) = (fastrand::Rng::with_seed(1), Queue::new(), vec![]);
        for task in 0..5000 {
            if rng.bool() {
                let (priority, is_ahead) = (rng.i32(-2..2), rng.bool());
                queue.insert(priority, is_ahead, task);
                plain.push((Reverse((priority, is_ahead)), task));
                plain.sort();
            } else {
                let next = (!plain.is_empty()).then(|| plain.remove(0).1);
                assert_eq!((queue.first().copied(), queue.with_first(|task| *task)), (next, next));
                assert_eq!(queue.pop(), next);
            }
        }
    }
}
