//! Reads kernel memory at the offsets that the loader found.

use aya_ebpf::helpers::generated::{
    bpf_ktime_get_ns, bpf_probe_read_kernel, bpf_probe_read_kernel_str, bpf_probe_read_user,
    bpf_skc_to_tcp_sock,
};
use bytemuck::{Pod, Zeroable};
use core::{mem::MaybeUninit, ptr};
use probe_ebpf::layout::{ABSENT, Field, Layout, SOURCES};

use super::verifier::read_words;

pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;

#[unsafe(no_mangle)]
static LAYOUT: Layout = [ABSENT; SOURCES.len()];

#[inline(always)]
pub fn layout(field: Field) -> u32 {
    // SAFETY: a reference is valid to read. Volatile, since the loader replaces the initial value.
    unsafe { ptr::read_volatile(&LAYOUT[field as usize]) }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn mapped(ipv4: u32) -> [u32; 4] {
    [0, 0, 0xffff_u32.to_be(), ipv4]
}

/// What cannot be read comes back as zeros.
#[inline(always)]
pub fn read_user<T: Pod>(address: u64) -> T {
    let mut value = T::zeroed();
    // SAFETY: the helper survives any source address and writes only `value`, whose size it is given.
    unsafe { bpf_probe_read_user(ptr::from_mut(&mut value).cast(), size_of::<T>() as u32, address as _) };
    value
}

/// A kernel address, possibly null or stale. What cannot be read comes back as zeros.
#[derive(Clone, Copy, Zeroable)]
pub struct Pointer(pub u64);

impl Pointer {
    /// Turns a pointer whose type the verifier tracks into a plain number, on which it allows any
    /// arithmetic.
    #[inline(always)]
    pub fn opaque(tracked: u64) -> Self {
        Self(Self(ptr::from_ref(&tracked) as u64).read())
    }

    /// To copy from one map to another, which a plain assignment would do byte by byte.
    #[inline(always)]
    pub fn to<T>(value: &T) -> Self {
        Self(ptr::from_ref(value) as u64)
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn plus(self, bytes: u32) -> Self {
        Self(self.0.wrapping_add(u64::from(bytes)))
    }

    #[inline(always)]
    pub fn at(self, field: Field) -> Self {
        if layout(field) == ABSENT { Self(0) } else { self.plus(layout(field)) }
    }

    #[inline(always)]
    pub fn read<T: Pod>(self) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper survives any source address and fills all of `value`, with zeros on a
        // fault. Any bytes make a valid `Pod`.
        unsafe {
            bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, self.0 as _);
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn read_into<T: Pod>(self, value: &mut T) {
        // SAFETY: as in `read`.
        unsafe { bpf_probe_read_kernel(ptr::from_mut(value).cast(), size_of::<T>() as u32, self.0 as _) };
    }

    #[inline(always)]
    pub fn read_text<const N: usize>(self, text: &mut [u8; N]) {
        // SAFETY: the helper survives any source address and writes at most `N` bytes.
        unsafe { bpf_probe_read_kernel_str(text.as_mut_ptr().cast(), N as u32, self.0 as _) };
    }

    #[inline(always)]
    pub fn get<T: Pod>(self, field: Field) -> T {
        self.at(field).read()
    }

    #[inline(always)]
    pub fn follow(self, field: Field) -> Self {
        Self(self.get(field))
    }
}

/// A pointer whose type the verifier knows, such as a tracepoint's argument. Its fields take no helper call.
#[derive(Clone, Copy)]
pub struct Typed(pub *const u8);

impl Typed {
    #[inline(always)]
    pub fn load<T: Pod>(self, field: Field) -> T {
        self.load_beyond(field, 0)
    }

    #[inline(always)]
    pub fn load_beyond<T: Pod>(self, field: Field, bytes: usize) -> T {
        // SAFETY: the verifier checks the offset and the size against the kernel's own type.
        unsafe { ptr::read_volatile(self.0.add(layout(field) as usize + bytes).cast()) }
    }

    /// The verifier knows the type of what it points to as well.
    #[inline(always)]
    pub fn follow(self, field: Field) -> Option<Self> {
        Some(Self(self.load::<u64>(field) as *const u8)).filter(|next| !next.0.is_null())
    }

    /// For a field beyond the type that the verifier knows, such as a `tcp_sock`'s in a `sock`.
    #[inline(always)]
    pub fn get<T: Pod>(self, field: Field) -> T {
        Pointer(self.0 as u64).plus(layout(field)).read()
    }

    #[inline(always)]
    pub fn opaque(self) -> Pointer {
        Pointer::opaque(self.0 as u64)
    }
}

/// A kernel struct, whether or not the verifier knows its type.
pub trait Object: Copy {
    /// What the pointer `bytes` past `field` points to. `None` if it is null, or if this kernel lacks the field.
    fn child(self, field: Field, bytes: u32) -> Option<Self>;
    fn address(self) -> Pointer;
}

impl Object for Pointer {
    #[inline(always)]
    fn child(self, field: Field, bytes: u32) -> Option<Self> {
        Some(Self(self.at(field).plus(bytes).read())).filter(|child| !child.is_null())
    }
    #[inline(always)]
    fn address(self) -> Pointer {
        self
    }
}

impl Object for Typed {
    #[inline(always)]
    fn child(self, field: Field, bytes: u32) -> Option<Self> {
        let child = if layout(field) == ABSENT { 0 } else { self.load_beyond::<u64>(field, bytes as usize) };
        (child != 0).then_some(Self(child as *const u8))
    }
    #[inline(always)]
    fn address(self) -> Pointer {
        Pointer(self.0 as u64)
    }
}

/// From Linux 6.17, what a typed pointer's `char *` member points to can be read without a helper.
#[inline(always)]
pub fn has_direct_reads() -> bool {
    layout(Field::DirectReads) != ABSENT
}

/// Reads `offset` bytes past what such a member points to. It needs [`has_direct_reads`].
#[inline(always)]
pub fn read_directly<T: Pod>(owner: Typed, member: Field, offset: u32) -> T {
    let start = owner.load::<u64>(member) as *const u8;
    // SAFETY: the kernel turns a fault into zeros, so any address is readable.
    unsafe { read_words(start.wrapping_add(offset as usize)) }
}

/// A socket whose TCP fields can be read.
pub trait TcpSocket: Copy {
    fn field<T: Pod>(self, field: Field) -> T;
    /// Its address, as a map's key.
    fn key(self) -> u64;

    #[inline(always)]
    fn net(self) -> Pointer {
        Pointer(self.field(Field::SockNet))
    }

    /// Whether it holds data that came after a gap.
    #[inline(always)]
    fn has_hole(self) -> bool {
        self.field::<u64>(Field::TcpOutOfOrder) != 0
    }
}

impl TcpSocket for Pointer {
    #[inline(always)]
    fn field<T: Pod>(self, field: Field) -> T {
        self.get(field)
    }

    #[inline(always)]
    fn key(self) -> u64 {
        self.0
    }
}

/// One that the verifier knows for a `tcp_sock`, so that its fields take no helper call.
#[derive(Clone, Copy)]
pub struct Tcp(pub Typed);

impl Tcp {
    #[inline(always)]
    pub fn of(sock: Typed) -> Option<Self> {
        // SAFETY: the verifier checks that it is a socket, and the helper that it is TCP's.
        let tcp = unsafe { bpf_skc_to_tcp_sock(sock.0.cast_mut().cast()) };
        (!tcp.is_null()).then_some(Self(Typed(tcp.cast())))
    }
}

/// Runs `work` if the socket is TCP's.
#[inline(always)]
pub fn with_tcp(sock: Typed, work: impl FnOnce(Tcp)) {
    if let Some(sock) = Tcp::of(sock) {
        work(sock);
    }
}

impl TcpSocket for Tcp {
    #[inline(always)]
    fn field<T: Pod>(self, field: Field) -> T {
        if layout(field) == ABSENT { T::zeroed() } else { self.0.load(field) }
    }

    #[inline(always)]
    fn key(self) -> u64 {
        self.0.0 as u64
    }
}
