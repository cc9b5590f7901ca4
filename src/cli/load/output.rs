//! Where a run's results go, and `hangup load report`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use crate::cli::print;
use crate::load::report;
use crate::load::results::LoadRun;
use crate::usage::Usage;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct LoadOutputArgs {
    /// The run's name in reports, such as "before" [default: "with hangup" or "without hangup"; with --pod, its name]
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// Save the run; "-" prints it in place of the report
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    pictures: Pictures,
}

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Runs saved with --json
    #[arg(value_name = "FILE", required = true, num_args = 1..=2)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    pictures: Pictures,
}

#[derive(clap::Args)]
struct Pictures {
    /// Write a self-contained page with verdicts and plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the plot of the kubelet's fds by itself
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl LoadOutputArgs {
    /// Finds a path that cannot be written now, rather than after an hour's run. It changes no file.
    pub fn check(&self) -> Result<()> {
        let paths = [("--json", &self.json), ("--html", &self.pictures.html), ("--svg", &self.pictures.svg)];
        distinct(paths.iter().filter_map(|(_, path)| path.as_ref()))?;
        for (flag, path) in paths {
            if let Some(path) = path.as_deref().filter(|path| !is_stdout(path)) {
                writable(path).with_context(|| format!("{flag} {}", path.display()))?;
            }
        }
        Ok(())
    }

    /// Tries every output, even after one has failed.
    pub fn write(&self, run: LoadRun) -> Result<()> {
        let saved = save("--json", &self.json, || Ok(serde_json::to_string_pretty(&run)? + "\n"));
        let taken = self.json.as_deref().is_some_and(is_stdout) || self.pictures.take_stdout();
        let runs = [run];
        let shown =
            if taken { Ok(()) } else { print(&format!("\n{}", report::text(&runs, width()))).map(drop) };
        saved.and(self.pictures.write(&runs)).and(shown)
    }
}

pub fn report(args: ReportArgs) -> Result<()> {
    let read = |path: &PathBuf| -> Result<LoadRun> { LoadRun::from_json(&std::fs::read(path)?) };
    let runs = args.runs.iter().map(|path| read(path).with_context(|| path.display().to_string()));
    let mut runs: Vec<LoadRun> = runs.collect::<Result<_>>()?;
    for input in &args.runs {
        distinct([input].into_iter().chain(&args.pictures.html).chain(&args.pictures.svg))?;
    }
    if matches!(&runs[..], [first, second] if first.label == second.label) {
        runs.iter_mut().zip(&args.runs).for_each(|(run, path)| run.label = path.display().to_string());
    }
    args.pictures.write(&runs)?;
    if args.pictures.take_stdout() {
        return Ok(());
    }
    print(&report::text(&runs, width())).map(drop)
}

fn width() -> u16 {
    terminal_size::terminal_size_of(std::io::stdout()).map_or(80, |(columns, _)| columns.0)
}

impl Pictures {
    fn write(&self, runs: &[LoadRun]) -> Result<()> {
        save("--html", &self.html, || Ok(report::page(runs)))
            .and(save("--svg", &self.svg, || Ok(report::fd_plot(runs))))
    }

    fn take_stdout(&self) -> bool {
        self.html.iter().chain(&self.svg).any(|path| is_stdout(path))
    }
}

fn distinct<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for path in paths {
        if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
            return Err(Usage(format!("{} is named twice and would be overwritten", path.display())).into());
        }
    }
    Ok(())
}

fn writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "it is a directory");
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok(access(if path.exists() { path } else { folder }, Access::WRITE_OK)?)
}

fn save(flag: &str, path: &Option<PathBuf>, content: impl FnOnce() -> Result<String>) -> Result<()> {
    match path {
        None => Ok(()),
        Some(path) if is_stdout(path) => print(&content()?).map(drop),
        Some(path) => std::fs::write(path, content()?).with_context(|| format!("{flag} {}", path.display())),
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}
