//! Memory windows.

use super::call::{invalid, or_errno, or_null};
use super::domains::{Domain, Place};
use super::object::{Hold, Kind, Object, Owned, Rank, destroy, member};
use super::queue_pairs::Qp;
use super::regions::Region;
use super::requests::send_flags;
use abi::*;
use device::{Result, WindowKind, require};
use libc::c_int;
use runtime::Adapter;
use std::mem::offset_of;
use transport::{Access, Action, Bind, SendRequest};
use wire::Key;

pub struct Window {
    first_key: Key,
    kind: WindowKind,
    _parent_domain: Option<Hold>,
}

impl Kind for Window {
    type C = ibv_mw;
    const NAME: &str = "memory window";
    const RANK: Rank = Rank::User;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_mw, handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.deallocate_window(self.first_key)
    }
}

pub extern "C" fn alloc_mw(domain: &Object<Domain>, r#type: u32) -> *mut Object<Window> {
    or_null("ibv_alloc_mw", || {
        let kind = match r#type {
            IBV_MW_TYPE_1 => WindowKind::Type1,
            IBV_MW_TYPE_2 => WindowKind::Type2,
            other => return Err(invalid(format!("there are no windows of type {other}"))),
        };
        let Place { session, context, c, pd, hold } = domain.place()?;
        let first_key = session.adapter.allocate_window(pd, kind)?;
        let window = Window { first_key, kind, _parent_domain: hold };
        let describe = |handle| ibv_mw { context, pd: c, rkey: first_key.0, handle, r#type };
        Ok(Object::create(&session, window, describe))
    })
}

pub extern "C" fn dealloc_mw(window: Option<Owned<Window>>) -> c_int {
    destroy("ibv_dealloc_mw", window)
}

/// Binds a window of type 1, under the next key.
pub unsafe extern "C" fn bind_mw(
    qp: &Object<Qp>,
    window: &Object<Window>,
    wanted: &ibv_mw_bind,
) -> c_int {
    or_errno("ibv_bind_mw", || {
        let old = member!(window, rkey).get();
        let key = old & !0xff | old.wrapping_add(1) & 0xff;
        // SAFETY: the struct names a live region.
        let action = unsafe { binding(window, key, &wanted.bind_info) }?;
        let flags = send_flags(wanted.send_flags);
        let request = SendRequest { id: wanted.wr_id, flags, action, target: qp.default_target() };
        qp.adapter()?.send(qp.handle, |mut sender| sender.post(request, &[]))?;
        member!(window, rkey).set(key);
        Ok(())
    })
}

/// The action of an `IBV_WR_BIND_MW` request.
///
/// # Safety
/// The struct must name a live window and region, or null.
#[cold]
pub unsafe fn posted_binding(wanted: &WindowBinding) -> Result<Action> {
    // SAFETY: the caller's promise.
    unsafe {
        let window = Object::<Window>::at(wanted.mw)?;
        require!(window.kind == WindowKind::Type2, INVAL, "a window of type 1 takes ibv_bind_mw");
        binding(window, wanted.rkey, &wanted.bind_info)
    }
}

unsafe fn binding(window: &Window, key: u32, range: &ibv_mw_bind_info) -> Result<Action> {
    let region = match range.length {
        0 => Key::default(),
        // SAFETY: the caller's promise.
        _ => unsafe { Object::<Region>::at(range.mr) }?.key,
    };
    // As on hardware, the request chooses only the low eight bits.
    let key = Key(window.first_key.0 & !0xff | key & 0xff);
    let access = Access::from_bits_truncate(range.mw_access_flags);
    Ok(Action::Bind(Bind { key, region, address: range.addr, length: range.length, access }))
}
