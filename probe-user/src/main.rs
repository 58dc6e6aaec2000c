//! The `probe` command.

fn main() -> std::process::ExitCode {
    probe_user::main()
}
