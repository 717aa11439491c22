//! Long sends and writes whose data stays in the sender's memory until the receiver fetches it.
//!
//! That is one copy in place of the ring's two, which pays once the memory is on huge pages. A loan
//! holds while its key and its queue pair do. One that cannot be fetched is refused and sent again.

use super::copier::WORTH_A_WAKE_UP;
use super::frames;
use super::hop::Hop;
use super::links::{Link, LinkId};
use super::summary::Life;
use crate::device::State;
use crate::resources::keys;
use shm::Direction;
use shm::ring::Frame;
use std::cell::Cell;
use transport::{Arrival, Borrower, Payload, Span};
use wire::packet::Header;
use wire::{Key, Mtu, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A longer message is lent in parts, so that fetching one holds no verb up for long.
const LONGEST_LOAN: u32 = 8 << 20;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Loan {
    address: u64,
    length: u32,
    key: u32,
    /// The key's, which tells this registration from a later one.
    stamp: u64,
    life: Life,
}

impl Link {
    /// See [`Carrier::loan_burst`](transport::Carrier::loan_burst).
    #[inline(never)]
    pub fn loan_burst(&self, key: Key, length: u32, mtu: Mtu) -> Option<u32> {
        let pays = self.takes_loans
            && length >= WORTH_A_WAKE_UP
            && keys::on(&self.home.board, key)?.is_huge();
        pays.then(|| mtu.packets(LONGEST_LOAN))
    }

    /// `span` has just been found under `key`.
    pub fn loan_of(&self, Span { address, length }: Span, key: Key, hop: &Hop) -> Loan {
        let stamp = keys::on(&self.home.board, key).map_or(0, |found| found.stamp);
        Loan { address, length, key: key.0, stamp, life: hop.life }
    }
}

struct Borrowing<'a> {
    link: &'a Link,
    loan: &'a Loan,
    /// Injected faults need to have each packet's bytes at hand.
    willing: bool,
    failed: Cell<bool>,
}

impl Borrowing<'_> {
    fn holds(&self) -> bool {
        let Self { link, loan, .. } = self;
        loan.life.goes_on(&link.board) && link.key_is_current(Key(loan.key), loan.stamp)
    }
}

impl Borrower for Borrowing<'_> {
    fn fetch(&self, from: Span, to: &[Span]) -> bool {
        let copy = (Direction::FromPeer, to, from);
        let fetched = self.willing && self.link.copy(copy, Key(self.loan.key), || self.holds());
        self.failed.set(!fetched);
        fetched
    }
}

impl State {
    pub fn take_loan(&mut self, link: LinkId, frame: &Frame<'_>, header: &Header, loan: &Loan) {
        let (tag, mtu) = frames::connection(frame);
        let Some(origin) = self.admit(header, |known| known.inbound_tag == tag) else { return };
        self.reply_before(header.destination, header);
        let Some(qp) = self.qps.get(header.destination) else { return };
        let borrowing = Borrowing {
            link: &self.paths.links[link],
            loan,
            willing: self.faults.is_none(),
            failed: Cell::new(false),
        };
        let payload =
            Payload::Lent(Span { address: loan.address, length: loan.length }, &borrowing);
        qp.receive(&Arrival { header, payload, mtu, origin, grh: None }, &mut self.resources);
        self.agenda.touch(qp);
        if borrowing.failed.get() {
            let (lender, for_good) = (qp.core.attributes().dest_qp, borrowing.holds());
            // This goes before the NAK. If it finds no room, that costs the lender a retry.
            frames::send_refusal(&mut self.paths.links[link], lender, for_good);
        }
    }

    /// `for_good` says that the loan held, so that the peer cannot fetch others either.
    #[cold]
    pub fn take_refusal(&mut self, link: LinkId, qpn: Qpn, for_good: bool) {
        self.paths.links[link].takes_loans &= !for_good;
        if let Some(qp) = self.qps.get(qpn) {
            qp.core.excuse_next_gap();
        }
    }
}
