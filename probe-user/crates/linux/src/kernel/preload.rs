//! Has the verifier check several programs at once. It takes most of the time until probe is ready.

use std::thread;

use aya::{Ebpf, programs::Program};

use super::btf::AttachPoints;

/// `wanted` has the programs' names, with their tracepoints if they have one. A program that fails here is
/// loaded again when it is attached, and that says why.
pub fn preload(ebpf: &mut Ebpf, btf: &AttachPoints, wanted: &[(&str, &str)]) {
    let Ok(btf) = btf.btf() else { return };
    thread::scope(|scope| {
        for (name, program) in ebpf.programs_mut() {
            let Some((_, tracepoint)) = wanted.iter().find(|(own, _)| *own == name) else { continue };
            _ = thread::Builder::new().spawn_scoped(scope, move || {
                let loaded = match program {
                    Program::BtfTracePoint(program) => program.load(tracepoint, btf),
                    Program::SchedClassifier(program) => program.load(),
                    Program::SocketFilter(program) => program.load(),
                    _ => Ok(()),
                };
                loaded.unwrap_or_else(|error| tracing::debug!("{name}: {error}"));
            });
        }
    });
}
