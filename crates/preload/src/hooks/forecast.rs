//! Answers that came with an `rdma_cm` event, to the queries that librdmacm is about to make.
//!
//! Only the program's own commands can make them wrong, so any other command discards them. What
//! a peer does meanwhile merely seems to happen a moment later.

use protocol::files::{FileId, Foreseen};
use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Rises as each command goes to the daemon, and again as it returns.
static CHANGES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The answers, their file, and the count of changes at which they hold.
    static LATEST: RefCell<(Vec<Foreseen>, FileId, u64)> = const { RefCell::new((Vec::new(), FileId(0), 0)) };
}

/// Marks one end of a round trip.
pub fn note_change() -> u64 {
    CHANGES.fetch_add(1, SeqCst) + 1
}

/// Keeps the answers from a round trip that began at count `began` and has just ended. They never
/// come to hold if another thread's command overlapped it.
pub fn keep(answers: Vec<Foreseen>, file: FileId, began: u64) {
    let _ = LATEST.try_with(|latest| latest.replace((answers, file, began + 1)));
}

pub fn look_up(file: FileId, query: [u32; 3]) -> Option<Vec<u8>> {
    let find = |latest: &RefCell<(Vec<Foreseen>, FileId, u64)>| {
        let (answers, source, valid_at) = &*latest.borrow();
        let answer = answers.iter().find(|answer| answer.query == query)?;
        ((*source, *valid_at) == (file, CHANGES.load(SeqCst))).then(|| answer.bytes.clone())
    };
    LATEST.try_with(find).ok()?
}
