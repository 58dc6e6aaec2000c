//! Keeps the nodes of one run in step, and shows how far they are.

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

pub struct Chorus {
    nodes: usize,
    /// Otherwise there are more than can run at once, and none waits for another.
    is_together: bool,
    /// How many have reached each stage, or have failed before it.
    reached: watch::Sender<[usize; 3]>,
    interrupted: watch::Sender<bool>,
    progress: Output,
}

/// One node's place in it.
pub struct Voice<'a> {
    chorus: &'a Chorus,
    stages_reached: std::cell::Cell<usize>,
}

impl Chorus {
    pub fn new(nodes: usize, is_together: bool) -> std::io::Result<Self> {
        let (reached, interrupted) = Default::default();
        Ok(Self { nodes, is_together, reached, interrupted, progress: Output::start(Stream::Stderr)? })
    }

    pub fn voice(&self) -> Voice<'_> {
        self.show_progress();
        Voice { chorus: self, stages_reached: 0.into() }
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
        self.interrupted.send_replace(true);
    }

    pub async fn until_interrupted(&self) {
        _ = self.interrupted.subscribe().wait_for(|interrupted| *interrupted).await;
    }

    pub async fn end(&self) {
        self.progress.settle().await;
    }
}

impl Voice<'_> {
    pub fn reach(&self, stage: Stage) {
        let (first, last) = (self.stages_reached.get(), stage as usize);
        if first <= last {
            self.stages_reached.set(last + 1);
            self.chorus
                .reached
                .send_modify(|reached| reached[first..=last].iter_mut().for_each(|count| *count += 1));
            self.chorus.show_progress();
        }
    }

    /// Until this node has reached `stage`, and all that it runs together with.
    pub async fn until_all(&self, stage: Stage) {
        let (Chorus { nodes, is_together, .. }, index) = (self.chorus, stage as usize);
        let has_come = |reached: &[usize; 3]| {
            self.stages_reached.get() > index && (!is_together || reached[index] == *nodes)
        };
        _ = self.chorus.reached.subscribe().wait_for(has_come).await;
    }
}
