//! The `hangup` binary. What holds for a whole process is chosen here, so that other users of the library
//! make their own choice.

mod allocator;
#[cfg(target_env = "gnu")]
mod name_service;

fn main() -> std::process::ExitCode {
    #[cfg(target_env = "gnu")]
    if cfg!(target_feature = "crt-static") {
        name_service::use_built_in();
    }
    hangup::run()
}
