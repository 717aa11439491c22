//! What a device needs from the process that it lives in, and from its fabric.

use crate::error::Result;
use crate::events::{Cookie, Event};
use crate::key_table::Found;
use crate::port::Port;
use protocol::{DeviceDescription, Lane, QpBlock, Subscription, xrc};
use shm::{FabricPage, KeyHeader, Record};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use transport::{AtomicOperation, Span};
use wire::{Address, Counter, Pin};

/// Where a device reads the fabric's epoch, and publishes its queue pairs and keys.
#[derive(Clone, Copy)]
pub struct Tables {
    pub fabric: &'static FabricPage,
    pub qps: &'static [Record],
    pub keys: &'static [Record],
    pub key_header: &'static KeyHeader,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Resolved {
    /// The number by which ports know the way.
    pub route: u32,
    /// That of the IP route, if there is one.
    pub hop_limit: Option<u8>,
}

/// The methods up to [`report`](Self::report) are called under a shard's lock, so they must be quick
/// and call no verb. The others never are.
pub trait Host: Send + Sync + Sized + 'static {
    type Port: Port;
    type Memory: Memory;

    fn now(&self) -> Duration;
    /// Has someone call [`Shard::tick`](crate::Shard::tick) for this lane soon.
    fn request_tick(&self, lane: Lane);
    /// Only the holder of the lane's lock counts for it.
    fn count(&self, lane: Lane, counter: Counter);
    /// It never hears of an object after the verb that destroys it has returned.
    fn raise(&self, event: Event);
    /// Takes back a queue's last [`Event::Completion`]. Returns false if the program has seen it.
    fn recall(&self, queue: Cookie) -> bool;
    /// Tells the user why something failed.
    fn report(&self, cause: &str);
    /// The device will never work again, so peers must stop waiting for it.
    fn play_dead(&self);

    /// A shard's way to the program's memory.
    fn memory(&self) -> Self::Memory;
    /// How many lanes the device may open.
    fn lane_limit(&self) -> usize;
    /// Lanes are opened in order.
    fn open_port(&self, lane: Lane) -> Result<Self::Port>;

    /// Asks the fabric anew for the ports and all routes. Returns the ports if anything that
    /// concerns a connection has changed.
    fn refresh(&self) -> Option<DeviceDescription>;
    /// What the device publishes now holds for this epoch.
    fn note_followed(&self, epoch: u64);
    /// Finds the way to `address`. On a network that can take a second, and fail.
    fn resolve(&self, address: &Address) -> Result<Resolved>;
    fn take_qp_block(&self) -> Result<QpBlock>;
    fn ask_about_xrc(&self, request: xrc::Request) -> Result<xrc::Reply>;
    fn subscribe(&self, subscription: Subscription) -> Result;
    fn unsubscribe(&self, subscription: Subscription);

    /// Checks that memory can be registered, and keeps its pages. Also says whether it lies in one
    /// shared mapping.
    fn pin(&self, memory: Range<u64>, write: bool) -> Result<(Pin, bool)>;
    /// Has `notice` say from now on whether the pin has been displaced: 1 if so, and 0 if not.
    fn watch_pin(&self, pin: Pin, notice: &'static AtomicU64);
    /// Like the last, it takes [`Pin::NONE`] too.
    fn unpin(&self, pin: Pin);
    /// Faults pages in ahead of their use.
    fn prefetch(&self, memory: Range<u64>, write: bool);
    /// Writes pages back to the file that they map, if any.
    fn persist(&self, memory: Range<u64>);
}

/// The program's memory. [`transport::Device`] says what the methods of the same names do.
pub trait Memory: Send {
    /// The program has run, and may have unmapped something.
    fn begin_batch(&mut self);
    fn is_accessible(&mut self, span: Span, write: bool) -> bool;
    fn has_vanished(&self, span: Span) -> bool;
    /// Hears of long transfers. Returns how many huge pages it has asked for.
    fn note_traffic(&mut self, region: &Found<'_>, span: Span) -> u32;
    /// Adds the addresses that some of a pin's memory has now.
    fn locate(&mut self, pin: Pin, memory: Range<u64>, found: &mut Vec<Range<u64>>);
    fn steer_to(&mut self, cpu: u16);
    fn place(&mut self, bytes: &[u8], spans: &[Span]);
    fn fetch(&mut self, span: Span, bytes: &mut [u8]);
    fn atomic(&mut self, word: Span, operation: AtomicOperation) -> u64;
}
