fn main() -> std::process::ExitCode {
    mongoroll::cli::main()
}
