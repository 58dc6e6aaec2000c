//! Keeps the nodes of one run in step, and shows how far they are.

use std::hash::{BuildHasher, RandomState};

use probe_model::text::printable;
use tokio::sync::watch;

use crate::report::output::{Output, Stream};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Recording,
    /// Its own part is over. It may go on recording for the others.
    Done,
    Ended,
}

pub struct Barrier {
    nodes: usize,
    /// The run's id. There is none if more nodes take part than can run at once, since none then waits for another.
    pub run: Option<u64>,
    /// How many have reached each stage, or have failed before it.
    reached: watch::Sender<[usize; 3]>,
    /// How often the user has pressed Ctrl-C.
    interruptions: watch::Sender<usize>,
    progress: Output,
}

/// One node's handle on the barrier.
pub struct Participant<'a> {
    pub barrier: &'a Barrier,
    stages_reached: std::cell::Cell<usize>,
}

impl Barrier {
    pub fn new(nodes: usize, is_together: bool) -> std::io::Result<Self> {
        let (reached, interruptions) = Default::default();
        let run = is_together.then(|| RandomState::new().hash_one(nodes) >> 12);
        Ok(Self { nodes, run, reached, interruptions, progress: Output::start(Stream::Stderr)? })
    }

    pub fn join(&self) -> Participant<'_> {
        self.show_progress();
        Participant { barrier: self, stages_reached: 0.into() }
    }

    pub fn tell(&self, node: &str, news: &str) {
        self.progress.print(format!("{}\n", printable(&format!("{node}: {news}"))));
    }

    fn show_progress(&self) {
        let [recording, _, ended] = *self.reached.borrow();
        self.progress.status(&format!(
            "{ended} of {} nodes done, {} at work. Ctrl-C ends.",
            self.nodes,
            recording - ended
        ));
    }

    pub fn interrupt(&self) {
        self.interruptions.send_modify(|count| *count += 1);
    }

    pub async fn until_interrupted(&self, times: usize) {
        _ = self.interruptions.subscribe().wait_for(|count| *count >= times).await;
    }

    pub async fn end(&self) {
        self.progress.settle().await;
    }
}

impl Participant<'_> {
    pub fn reach(&self, stage: Stage) {
        let (first, last) = (self.stages_reached.get(), stage as usize);
        if first <= last {
            self.stages_reached.set(last + 1);
            self.barrier
                .reached
                .send_modify(|reached| reached[first..=last].iter_mut().for_each(|count| *count += 1));
            self.barrier.show_progress();
        }
    }

    /// Waits until this node, and every node that runs together with it, has reached `stage`.
    pub async fn until_all(&self, stage: Stage) {
        let (Barrier { nodes, run, .. }, index) = (self.barrier, stage as usize);
        let has_come = |reached: &[usize; 3]| {
            self.stages_reached.get() > index && (run.is_none() || reached[index] == *nodes)
        };
        _ = self.barrier.reached.subscribe().wait_for(has_come).await;
    }
}
