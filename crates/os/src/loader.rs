//! The objects that the dynamic loader has loaded.
#![allow(unsafe_code)]

use crate::lock::keep_from_forking;
use libc::{c_int, c_void, dl_iterate_phdr, dl_phdr_info};
use std::ffi::{CStr, CString};

/// Visits the program and its libraries, until `visit` returns true. Returns whether it has.
pub fn any_object<F: FnMut(&dl_phdr_info, &CStr) -> bool>(mut visit: F) -> bool {
    unsafe extern "C" fn call<F: FnMut(&dl_phdr_info, &CStr) -> bool>(
        object: *mut dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a description with a name, and the pointer that it was given.
        unsafe { (*visit.cast::<F>())(&*object, CStr::from_ptr((*object).dlpi_name)).into() }
    }
    // In a child, glibc would leave the list locked for good.
    let _whole = keep_from_forking();
    // SAFETY: `visit` outlives the call.
    unsafe { dl_iterate_phdr(Some(call::<F>), (&raw mut visit).cast()) != 0 }
}

/// Whether the name of the file begins so.
pub fn is_called(path: &CStr, name: &str) -> bool {
    path.to_bytes()
        .rsplit(|&byte| byte == b'/')
        .next()
        .is_some_and(|file| file.starts_with(name.as_bytes()))
}

/// How many objects have ever been loaded.
pub fn loads() -> u64 {
    let mut count = 0;
    any_object(|object, _| {
        count = object.dlpi_adds;
        true
    });
    count
}

/// The path of the loaded library whose file's name begins so.
pub fn path_of(name: &str) -> Option<CString> {
    let mut found = None;
    any_object(|_, path| is_called(path, name) && found.replace(path.to_owned()).is_none());
    found
}
