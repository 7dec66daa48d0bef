/// The system's gives large buffers back at once, and faulting them in again halves the speed of scans.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    mongoroll::cli::main()
}
