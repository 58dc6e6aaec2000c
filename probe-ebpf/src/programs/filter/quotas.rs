//! Limits how many slots, and how much of the ring, one client's DNS queries may take.

use aya_ebpf::{macros::map, maps::Array};
use probe_ebpf::{Endpoint, shared::switch};

use crate::read::{config::is_on, kernel::now};

/// About a quarter of a second.
const WINDOW_SHIFT: u32 = 28;
const FOLLOWED_PER_WINDOW: u32 = 64;
const FAILURES_PER_WINDOW: u32 = 16;
/// Keeps slots for the others while one client floods a silent resolver.
const MOST_UNANSWERED: u32 = 256;

#[repr(C)]
pub struct Quota {
    window: u32,
    followed: u32,
    failures: u32,
    /// How many of its queries wait. The count decays by an eighth in each window.
    unanswered: u32,
}

/// Indexed by a hash of the client's address.
#[map]
static QUOTAS: Array<Quota> = Array::with_max_entries(1024, 0);

#[inline(always)]
fn quota(client: &Endpoint) -> Option<&'static mut Quota> {
    let hash = u32::from_be(client.folded()).wrapping_mul(0x9e37_79b9) >> 22;
    // SAFETY: map values stay valid while we run. Races between CPUs can only miscount.
    QUOTAS.get_ptr_mut(hash).map(|quota| unsafe { &mut *quota })
}

#[inline(always)]
fn current_quota(client: &Endpoint, now: u64) -> Option<&'static mut Quota> {
    let (quota, window) = (quota(client)?, (now >> WINDOW_SHIFT) as u32);
    if quota.window != window {
        let unanswered = if window.wrapping_sub(quota.window) < 8 { quota.unanswered * 7 / 8 } else { 0 };
        *quota = Quota { window, followed: 0, failures: 0, unanswered };
    }
    Some(quota)
}

impl Quota {
    /// Whether one more query is reported.
    #[inline(always)]
    pub fn follow(&mut self) -> bool {
        let is_followed = self.followed < FOLLOWED_PER_WINDOW || is_on(switch::EVERY_QUERY);
        self.followed += u32::from(is_followed);
        is_followed
    }
}

/// `None` if too many of the client's queries wait already.
#[inline(always)]
pub fn note_asked(client: &Endpoint, now: u64) -> Option<&'static mut Quota> {
    let quota = current_quota(client, now).filter(|quota| quota.unanswered < MOST_UNANSWERED)?;
    quota.unanswered += 1;
    Some(quota)
}

#[inline(always)]
pub fn note_answered(client: &Endpoint) {
    if let Some(quota) = quota(client) {
        quota.unanswered = quota.unanswered.saturating_sub(1);
    }
}

/// Whether this client's next query will be reported.
#[inline(always)]
pub fn will_follow(client: &Endpoint) -> bool {
    let has_quota = || current_quota(client, now()).is_some_and(|quota| quota.followed < FOLLOWED_PER_WINDOW);
    is_on(switch::TRACING) && (is_on(switch::EVERY_QUERY) || has_quota())
}

/// Whether one more failure of this client is reported. A few tell as much as a flood.
#[inline(never)]
pub fn may_show_failure(client: &Endpoint) -> bool {
    current_quota(client, now()).is_some_and(|quota| {
        quota.failures += 1;
        quota.failures <= FAILURES_PER_WINDOW
    })
}
