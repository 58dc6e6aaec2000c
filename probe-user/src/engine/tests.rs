//! Tests of the engine on hand-written inputs.
