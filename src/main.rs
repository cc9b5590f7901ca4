//! The `hangup` binary. The allocator is chosen here, so that other users of the library keep their own.

mod allocator;

fn main() -> std::process::ExitCode {
    hangup::run()
}
