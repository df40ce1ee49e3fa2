//! Small blocks come from mimalloc, which takes no lock for them, and large ones from one shared heap.
//!
//! Batches and pages are made on one thread and freed on another, and work moves between threads.
//! With a heap for each thread, each keeps its own peak: a copy then takes twice the memory, and
//! four times with rows of 10 MB.
#![expect(unsafe_code, reason = "an allocator has no safe interface")]

use std::alloc::{GlobalAlloc, Layout, System};

use mimalloc::MiMalloc;

const LARGE_BYTES: usize = 8 << 10;

pub(crate) struct BySize;

fn is_large(bytes: usize) -> bool {
    bytes >= LARGE_BYTES
}

// SAFETY: a block's size alone says which allocator has it, and callers give that size with every
// call. `realloc` moves a block that crosses the line. Each method passes its caller's promises on.
unsafe impl GlobalAlloc for BySize {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if is_large(layout.size()) { System.alloc(layout) } else { MiMalloc.alloc(layout) }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if is_large(layout.size()) {
                System.alloc_zeroed(layout)
            } else {
                MiMalloc.alloc_zeroed(layout)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            if is_large(layout.size()) {
                System.dealloc(block, layout)
            } else {
                MiMalloc.dealloc(block, layout)
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above. The caller promises that `bytes` is a valid size for this alignment, and
        // the copy fits both blocks, which are distinct. After a failure the old block stays valid.
        unsafe {
            match (is_large(layout.size()), is_large(bytes)) {
                (true, true) => System.realloc(block, layout, bytes),
                (false, false) => MiMalloc.realloc(block, layout, bytes),
                _ => {
                    let moved =
                        self.alloc(Layout::from_size_align_unchecked(bytes, layout.align()));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, bytes.min(layout.size()));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

/// Must come before the second thread. The heap keeps what a few batches free, since fresh pages
/// cost more than decoding into them.
pub(crate) fn share_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, 32 << 20),
        (libc::M_TRIM_THRESHOLD, 64 << 20),
    ] {
        // SAFETY: it takes two numbers and refuses those out of range, and no other thread allocates yet.
        unsafe { libc::mallopt(parameter, value) };
    }
}

#[cfg(test)]
mod tests {
    use super::LARGE_BYTES;

    #[test]
    fn a_block_keeps_its_bytes_when_it_changes_allocators() {
        let pattern = |length: usize| (0..length).map(|index| (index % 251) as u8);
        let mut bytes = Vec::new();
        for length in [1, LARGE_BYTES - 1, LARGE_BYTES, 40 << 20, LARGE_BYTES, LARGE_BYTES - 1, 1] {
            let kept = bytes.len().min(length).min(2 * LARGE_BYTES);
            bytes.truncate(kept);
            bytes.shrink_to(length);
            bytes.reserve_exact(length - kept);
            assert_eq!(bytes.capacity(), length);
            assert!(bytes.iter().copied().eq(pattern(kept)), "at {length} bytes");
            bytes.extend(pattern(length.min(2 * LARGE_BYTES)).skip(kept));
        }
    }
}
