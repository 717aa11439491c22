//! Diverts the system calls in some of libc's functions.
//!
//! In each, the instruction just before `syscall` has five bytes, and becomes a jump. One instruction
//! replaces one, so a thread may be anywhere in the function meanwhile; and libc goes on setting
//! `errno`. UCX, Open MPI and libfabric overwrite the functions' starts, and then call `syscall()`,
//! which is diverted too.
#![allow(unsafe_code)]

use crate::bytes::pointer;
use crate::obstacle::Obstacle;
use libc::c_long;
use memchr::memmem;
use os::memory::whole_pages;
use rustix::mm::{MprotectFlags, mprotect};
use std::arch::{asm, naked_asm};
use std::ffi::CStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Takes a call's number and arguments. If it returns true, it has made the call and put the result
/// in place of the number.
pub type Handler = unsafe extern "C" fn(*mut [u64; 7]) -> bool;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const JUMP: u8 = 0xe9;
/// `mov r9, [rsp + 8]`, which fetches the last argument of `syscall()`.
const FETCH_LAST_ARGUMENT: [u8; 5] = [0x4c, 0x8b, 0x4c, 0x24, 0x08];
/// How other libraries' hooks begin: with a jump, or by loading its target.
const FOREIGN_HOOKS: [&[u8]; 5] = [&[JUMP], &[0xeb], &[0xff, 0x25], &[0x48, 0xb8], &[0x49, 0xbb]];
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// A function makes its system call within this many bytes.
const LONGEST_FUNCTION: usize = 160;
const CACHE_LINE: u64 = 64;

/// `mov eax, number`.
const fn load(number: c_long) -> [u8; 5] {
    [0xb8, number as u8, (number >> 8) as u8, 0, 0]
}

macro_rules! sites {
    ($($index:literal $function:literal $instruction:expr;)*) => {
        const COUNT: usize = [$($index),*].len();
        pub const FUNCTIONS: [&CStr; COUNT] = [$($function),*];
        const INSTRUCTIONS: [[u8; 5]; COUNT] = [$($instruction),*];
        const STUBS: [unsafe extern "C" fn(); COUNT] = [$(stub::<$index>),*];
    };
}

sites! {
    0 c"syscall" FETCH_LAST_ARGUMENT;
    1 c"munmap" load(libc::SYS_munmap);
    2 c"mmap" load(libc::SYS_mmap);
    3 c"mremap" load(libc::SYS_mremap);
    4 c"madvise" load(libc::SYS_madvise);
    5 c"mprotect" load(libc::SYS_mprotect);
    6 c"pkey_mprotect" load(libc::SYS_pkey_mprotect);
    7 c"brk" load(libc::SYS_brk);
    8 c"shmat" load(libc::SYS_shmat);
    9 c"shmdt" load(libc::SYS_shmdt);
    10 c"remap_file_pages" load(libc::SYS_remap_file_pages);
    11 c"ftruncate" load(libc::SYS_ftruncate);
    12 c"ucm_brk_syscall" load(libc::SYS_brk);
}
/// The rest are UCX's.
pub const IN_LIBC: usize = 12;

/// For each function, the address of its `syscall` instruction.
static RESUMPTIONS: [AtomicU64; COUNT] = [const { AtomicU64::new(0) }; _];
static HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Begins with the instruction that its jump has replaced.
#[unsafe(naked)]
unsafe extern "C" fn stub<const INDEX: usize>() {
    naked_asm!(
        ".byte {}, {}, {}, {}, {}",
        "mov r11, [rip + {resumptions} + {offset}]",
        "jmp {ask_handler}",
        const INSTRUCTIONS[INDEX][0],
        const INSTRUCTIONS[INDEX][1],
        const INSTRUCTIONS[INDEX][2],
        const INSTRUCTIONS[INDEX][3],
        const INSTRUCTIONS[INDEX][4],
        resumptions = sym RESUMPTIONS,
        offset = const 8 * INDEX,
        ask_handler = sym ask_handler,
    )
}

/// Like `syscall`, it may change only `rax`, `rcx` and `r11`, and spares the red zone. It goes on at
/// the `syscall` instruction in `r11`, or after that if the handler has made the call.
#[unsafe(naked)]
unsafe extern "C" fn ask_handler() {
    naked_asm!(
        "lea rsp, [rsp - 128]",
        "push r11; push rbx",
        "push r9; push r8; push r10; push rdx; push rsi; push rdi; push rax",
        "mov rbx, rsp; mov rdi, rsp; and rsp, -16",
        "call [rip + {handler}]",
        "mov rsp, rbx; movzx ecx, al",
        "pop rax; pop rdi; pop rsi; pop rdx; pop r10; pop r8; pop r9",
        "pop rbx; pop r11",
        "lea rsp, [rsp + 128]",
        "lea r11, [r11 + 2 * rcx]",
        "jmp r11",
        handler = sym HANDLER,
    )
}

/// Makes the function with this index pass its system call to `handler`, unless it does already.
///
/// # Safety
/// `entry` must be that function's address, and only one thread at a time may call this.
pub unsafe fn divert(index: usize, entry: u64, handler: Handler) -> Result<(), Obstacle> {
    // SAFETY: other code follows each of these functions.
    let code = unsafe { pointer(entry).cast::<[u8; LONGEST_FUNCTION]>().read_volatile() };
    let start = code.strip_prefix(&ENDBR64).unwrap_or(&code);
    let resumption = RESUMPTIONS[index].load(Relaxed);
    let is_ours = resumption != 0 && code[(resumption - entry) as usize - 5] == JUMP;
    if is_ours || FOREIGN_HOOKS.iter().any(|hook| start.starts_with(hook)) {
        return Ok(());
    }
    let is_site = |bytes: &[u8]| bytes[..5] == INSTRUCTIONS[index] && bytes[5..] == SYSCALL;
    let offset = code.windows(7).position(is_site).ok_or(Obstacle::Unfamiliar(FUNCTIONS[index]))?;
    let site = entry + offset as u64;
    let distance = (STUBS[index] as usize as u64).wrapping_sub(site + 5) as i64;
    let Ok([a, b, c, d]) = i32::try_from(distance).map(i32::to_le_bytes) else {
        // SAFETY: this changes nothing. It only finds out whether a change would be allowed.
        return unsafe { overwrite(site, INSTRUCTIONS[index]) }.and(Err(Obstacle::TooFar));
    };
    HANDLER.store(handler as usize, Release);
    RESUMPTIONS[index].store(site + 5, Release);
    // SAFETY: the stub does what the old instruction did, and comes back.
    unsafe { overwrite(site, [JUMP, a, b, c, d]) }
}

/// Replaces an instruction in one step.
unsafe fn overwrite(site: u64, instruction: [u8; 5]) -> Result<(), Obstacle> {
    // An exchange across two cache lines is frowned upon.
    let start = site.min((site + 5).next_multiple_of(CACHE_LINE) - 8);
    let pages = whole_pages(start..start + 8);
    let rights = MprotectFlags::READ | MprotectFlags::EXEC;
    // SAFETY: the caller's promise. The code stays executable throughout.
    unsafe {
        let protect = |rights| {
            mprotect(pointer(pages.start).cast(), (pages.end - pages.start) as usize, rights)
        };
        protect(rights | MprotectFlags::WRITE).map_err(Obstacle::Unwritable)?;
        let mut bytes = pointer(start).cast::<[u8; 8]>().read_volatile();
        bytes[(site - start) as usize..][..5].copy_from_slice(&instruction);
        asm!("xchg [{}], {}", in(reg) start, inout(reg) u64::from_ne_bytes(bytes) => _);
        let _ = protect(rights);
    }
    ask_valgrind([VALGRIND_DISCARD_TRANSLATIONS, site, 5, 0, 0, 0]);
    Ok(())
}

/// Whether some code may hold a `syscall` instruction that takes pages away and is not diverted.
pub fn makes_system_calls(code: &[u8]) -> bool {
    memmem::find_iter(code, &SYSCALL).any(|offset| {
        let address = code.as_ptr().addr() as u64 + offset as u64;
        let is_diverted = RESUMPTIONS.iter().any(|ours| ours.load(Acquire) == address);
        !is_diverted && !is_harmless(&code[..offset], &code[offset + SYSCALL.len()..])
    })
}

/// Tells by the bytes round them whether those of `syscall` are part of a number, or are a call that
/// leaves memory alone. In doubt they are neither.
fn is_harmless(before: &[u8], after: &[u8]) -> bool {
    let ends_small_number = matches!(after, [0 | 0xff, ..]);
    // That of a call, a jump or an address relative to the instruction.
    let begins_distance = matches!(after, [_, 0 | 0xff, ..])
        && match *before {
            [.., 0xe8 | JUMP] | [.., 0x0f, 0x80..=0x8f] => true,
            [.., operands] => operands & 0xc7 == 0x05,
            [] => false,
        };
    let is_other_call = match *before {
        [.., 0xb8, low, high, 0, 0] | [.., 0xc7, 0xc0, low, high, 0, 0] => {
            !INSTRUCTIONS.contains(&[0xb8, low, high, 0, 0])
        }
        _ => false,
    };
    ends_small_number || begins_distance || is_other_call
}

/// # Safety
/// That of the call.
pub unsafe fn system_call(number: c_long, [a, b, c, d, e, f]: [u64; 6]) -> c_long {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "syscall",
            inout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            out("rcx") _, out("r11") _,
            options(nostack),
        );
    }
    result
}

const VALGRIND_IS_RUNNING: u64 = 0x1001;
const VALGRIND_DISCARD_TRANSLATIONS: u64 = 0x1002;

pub fn is_under_valgrind() -> bool {
    ask_valgrind([VALGRIND_IS_RUNNING, 0, 0, 0, 0, 0]) != 0
}

/// Without valgrind, these instructions do nothing and the answer is 0.
fn ask_valgrind(request: [u64; 6]) -> u64 {
    let mut answer = 0;
    // SAFETY: the rotations add up to two full turns.
    unsafe {
        asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") request.as_ptr(),
            inout("rdx") answer,
        );
    }
    answer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_may_unmap_is_a_way_past_the_hooks() {
        let munmap = b"\xb8\x0b\x00\x00\x00\x0f\x05\xc3";
        let by_register = b"\x48\x89\xf8\x0f\x05\x48\xff\xc0";
        let futex = b"\xb8\xca\x00\x00\x00\x0f\x05\x48\x83";
        let call = b"\xe8\x0f\x05\xfa\xff\xc3";
        let load = b"\xf2\x0f\x58\x0d\x0f\x05\x06\x00";
        let found = [&munmap[..], by_register, futex, call, load].map(makes_system_calls);
        assert_eq!(found, [true, true, false, false, false]);
    }
}
