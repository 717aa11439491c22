//! Long sends and writes whose data stays in the sender's memory until the receiver fetches it.
//!
//! That is one copy in place of the ring's two, which pays once the memory is on huge pages. A loan
//! holds while its key and its queue pair do. One that cannot be fetched is refused and sent again.

use super::copier::{self, WORTH_A_WAKE_UP};
use super::frames::Loan;
use super::link::Link;
use crate::accounts::Accounts;
use device::{Ends, Life};
use shm::{Direction, Subject};
use std::sync::atomic::Ordering::Relaxed;
use transport::{Borrower, Span};
use wire::{Counter, Key, Qpn};

/// Whether to lend `length` bytes under `key`.
#[inline]
pub fn is_wanted(link: &Link, key: Key, length: u32) -> bool {
    let pays =
        || length >= WORTH_A_WAKE_UP && link.home.region(key).is_some_and(|found| found.is_huge());
    // The null region has no bytes to fetch, and a displaced one has them elsewhere.
    let has_bytes = || {
        link.home.region(key).is_some_and(|found| found.region.address != 0 && found.is_in_place())
    };
    link.home.accelerations.loans.applies(pays)
        && link.outbound().loans_fail.load(Relaxed) == 0
        && has_bytes()
}

/// `span` has just been found under `key`.
pub fn describe(link: &Link, Span { address, length, .. }: Span, key: Key, ends: &Ends) -> Loan {
    let stamp = link.home.region(key).map_or(0, |found| found.stamp);
    let life = Life::in_record(&link.home.tables.qps[ends.own_index as usize]).0.into();
    Loan { address, stamp, length, key: key.0, qp: ends.own.get(), index: ends.own_index, life }
}

pub struct Borrowing<'a> {
    link: &'a Link,
    accounts: &'a Accounts,
    loan: Loan,
    is_mapped: bool,
}

impl<'a> Borrowing<'a> {
    pub fn new(link: &'a mut Link, accounts: &'a Accounts, loan: Loan) -> Self {
        let is_mapped = link.peer.map_keys().is_ok() && link.peer.map_qp(loan.index).is_ok();
        Self { link, accounts, loan, is_mapped }
    }

    fn holds(&self) -> bool {
        let (peer, loan) = (&self.link.peer, &self.loan);
        peer.qp(loan.index).is_some_and(|record| u64::from(Life::in_record(record).0) == loan.life)
            && peer.has_key(Key(loan.key), loan.stamp)
    }
}

impl Borrower for Borrowing<'_> {
    fn fetch(&self, from: Span, to: &[Span]) -> bool {
        let Self { link, accounts, loan, .. } = *self;
        // Faults need each packet's bytes at hand. The lender is about to hear of them too.
        if link.home.is_packetwise() {
            return false;
        }
        let subject = Subject(Key(loan.key), Qpn::new(loan.qp));
        let copied =
            copier::copy((link, accounts), (Direction::FromPeer, to, from), subject, || {
                self.holds()
            });
        // A queue pair that fails by itself gives its buffers back without waiting for us.
        let holds = self.holds();
        if copied && holds {
            accounts.count(Counter::Loan);
        } else if let Some(theirs) = link.inbound().filter(|_| holds || !self.is_mapped) {
            theirs.loans_fail.store(1, Relaxed);
        }
        copied && holds
    }
}
