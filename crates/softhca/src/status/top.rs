//! `softhca top`: the fabric's tables, redrawn with rates and their history.

use super::table::{Table, printable, scaled};
use super::{fetch, sections};
use crate::options::FabricName;
use anyhow::{Result, ensure};
use clap::Args;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Print, PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use protocol::status::{FabricStatus, Traffic};
use protocol::{MemberId, NodeId};
use std::collections::{HashMap, VecDeque};
use std::io::{IsTerminal, Write, stdout};
use std::time::{Duration, Instant};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// How long a redraw waits for the processes to describe their objects.
const PATIENCE: Duration = Duration::from_millis(250);
/// After this many samples, a process that has not answered is asked again.
const SAMPLES_PER_RETRY: usize = 10;
const LONGEST_HISTORY: usize = 240;

#[derive(Args)]
pub struct TopOptions {
    /// Time between samples
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    fabric: FabricName,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("the interval is a number from 0.1 to 3600")
}

pub fn top(options: &TopOptions) -> Result<()> {
    ensure!(
        stdout().is_terminal(),
        "top needs a terminal; scripts can use `softhca status --json`"
    );
    let _screen = Screen::enter()?;
    let mut view = View::default();
    for sample in 0.. {
        // Each question to a stopped process would stay queued for it.
        let status = fetch(&options.fabric, false, PATIENCE, |process| {
            sample % SAMPLES_PER_RETRY == 0 || !view.is_silent(process.member)
        })?;
        view.update(status, Instant::now());
        let next = Instant::now() + options.interval;
        loop {
            view.draw(&options.fabric.to_string())?;
            if !event::poll(next.saturating_duration_since(Instant::now()))? {
                break;
            }
            if let Event::Key(key) = event::read()?
                && (matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                    || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL))
            {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// The terminal, until this is dropped.
struct Screen;

impl Screen {
    fn enter() -> Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(stdout(), terminal::EnterAlternateScreen, cursor::Hide)?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Port(NodeId, u8),
    Process(MemberId),
}

/// Rates per second.
#[derive(Default)]
struct History {
    total: Traffic,
    sent: f64,
    received: f64,
    packets: f64,
    /// Bytes in both directions, the newest last.
    samples: VecDeque<f64>,
}

impl History {
    fn record(&mut self, total: Traffic, seconds: f64) {
        let earlier = std::mem::replace(&mut self.total, total);
        let rate = |count: fn(Traffic) -> u64| {
            count(total).saturating_sub(count(earlier)) as f64 / seconds
        };
        self.sent = rate(|traffic| traffic.sent_bytes);
        self.received = rate(|traffic| traffic.received_bytes);
        self.packets = rate(|traffic| traffic.sent_packets + traffic.received_packets);
        self.samples.push_back(self.sent + self.received);
        if self.samples.len() > LONGEST_HISTORY {
            self.samples.pop_front();
        }
    }

    fn rates(&self) -> [String; 3] {
        [(self.sent, "B/s"), (self.received, "B/s"), (self.packets, "")]
            .map(|(rate, unit)| format!("{:>1$}", scaled(rate, unit), 6 + unit.len()))
    }

    /// The latest `width` samples, against the highest of them.
    fn sparkline(&self, width: usize) -> String {
        const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let shown = self.samples.iter().skip(self.samples.len().saturating_sub(width));
        let highest = shown.clone().copied().fold(1.0, f64::max);
        shown.map(|sample| BARS[(sample / highest * 8.0).ceil() as usize]).collect()
    }
}

#[derive(Default)]
struct View {
    latest: Option<(FabricStatus, Instant)>,
    histories: HashMap<Subject, History>,
}

impl View {
    fn is_silent(&self, member: MemberId) -> bool {
        let mut processes = self.latest.iter().flat_map(|(status, _)| &status.processes);
        processes.any(|process| process.member == member && process.objects.is_none())
    }

    fn update(&mut self, status: Option<FabricStatus>, now: Instant) {
        let mut earlier = std::mem::take(&mut self.histories);
        let previous = self.latest.take();
        let Some(status) = status else { return };
        let seconds = previous
            .filter(|(previous, _)| previous.daemon_pid == status.daemon_pid)
            .map(|(_, then)| (now - then).as_secs_f64());
        let ports = status.nodes.iter().flat_map(|node| {
            node.ports.iter().map(|port| (Subject::Port(node.id, port.number), port.traffic))
        });
        let processes = status.processes.iter();
        let processes =
            processes.map(|process| (Subject::Process(process.member), process.traffic));
        for (subject, total) in ports.chain(processes) {
            let mut history = earlier.remove(&subject).unwrap_or_default();
            match seconds {
                Some(seconds) => history.record(total, seconds),
                None => history = History { total, ..History::default() },
            }
            self.histories.insert(subject, history);
        }
        self.latest = Some((status, now));
    }

    /// A table whose last column is a sparkline that fills the screen's width.
    fn with_history<const N: usize>(
        &self,
        headings: &'static [&'static str; N],
        rows: impl Iterator<Item = Subject>,
        cells: impl Fn(usize, &History) -> [String; N],
        width: usize,
    ) -> Vec<String> {
        let mut histories: Vec<_> =
            rows.map(|subject| &self.histories[&subject]).enumerate().collect();
        // The busy ones must survive the cut.
        histories.sort_by_key(|(_, history)| history.packets == 0.0);
        let table =
            Table::new(headings, histories.iter().map(|&(row, history)| cells(row, history)));
        let mut lines = table.lines();
        let room = width.saturating_sub(lines.first().map_or(0, |heading| heading.width() + 2));
        let sparklines = histories.iter().map(|(_, history)| history.sparkline(room));
        for (line, sparkline) in
            lines.iter_mut().zip(["HISTORY".into()].into_iter().chain(sparklines))
        {
            *line += &format!("  {sparkline}");
        }
        lines
    }

    fn ports(&self, status: &FabricStatus, width: usize) -> Vec<String> {
        let ports: Vec<_> = (status.nodes.iter())
            .flat_map(|node| node.ports.iter().map(move |port| (node, port)))
            .collect();
        let subjects = ports.iter().map(|(node, port)| Subject::Port(node.id, port.number));
        let cells = |row: usize, history: &History| {
            let ((node, port), [sent, received, packets]) = (ports[row], history.rates());
            let name = clip(&printable(&node.name), width / 4);
            [format!("{name}/{}", port.number), port.state.clone(), sent, received, packets]
        };
        self.with_history(
            &["PORT", "STATE", "SENT>", "RECEIVED>", "PKT/S>"],
            subjects,
            cells,
            width,
        )
    }

    fn processes(&self, status: &FabricStatus, width: usize) -> Vec<String> {
        let subjects = status.processes.iter().map(|process| Subject::Process(process.member));
        let cells = |row: usize, history: &History| {
            let (process, [sent, fetched, packets]) = (&status.processes[row], history.rates());
            let qps = process.objects.as_ref().map_or("?".into(), |all| all.qp_count.to_string());
            let (pid, command) = (process.program.pid.to_string(), process.program.command.clone());
            [pid, command, qps, sent, fetched, packets]
        };
        let headings = &["PID>", "COMMAND", "QPS>", "SENT>", "FETCHED>", "PKT/S>"];
        self.with_history(headings, subjects, cells, width)
    }

    fn draw(&self, name: &str) -> Result<()> {
        let (width, height) = terminal::size()?;
        let (width, height) = (usize::from(width), usize::from(height));
        let (title, tables) = match &self.latest {
            None => (printable(&format!("Fabric {name}: not running")), Vec::new()),
            Some((status, _)) => {
                let mut tables = vec![self.ports(status, width), self.processes(status, width)];
                let others = [
                    sections::queue_pairs,
                    sections::endpoints,
                    sections::counters,
                    sections::errors,
                ];
                tables.extend(others.map(|section| section(status).lines()));
                (sections::title(name, status), tables)
            }
        };
        let mut frame = Vec::new();
        let title = clip(&format!("{title}  (q quits)"), width);
        queue!(frame, cursor::MoveTo(0, 0), Clear(ClearType::CurrentLine))?;
        queue!(frame, PrintStyledContent(title.bold()))?;
        for table in share(tables, height.saturating_sub(1)) {
            queue!(frame, cursor::MoveToNextLine(1), Clear(ClearType::CurrentLine))?;
            for (row, line) in table.iter().enumerate() {
                queue!(frame, cursor::MoveToNextLine(1), Clear(ClearType::CurrentLine))?;
                match row {
                    0 => queue!(
                        frame,
                        PrintStyledContent(clip(&format!("{line:width$}"), width).reverse())
                    ),
                    _ => queue!(frame, Print(clip(line, width))),
                }?;
            }
        }
        queue!(frame, Clear(ClearType::FromCursorDown))?;
        stdout().write_all(&frame)?;
        Ok(stdout().flush()?)
    }
}

/// Cuts the longest tables until all fit `height` lines, each with an empty line above it.
fn share(mut tables: Vec<Vec<String>>, height: usize) -> Vec<Vec<String>> {
    const LEAST: usize = 3;
    tables.retain(|table| !table.is_empty());
    let needs = |tables: &[Vec<String>], most| -> usize {
        tables.iter().map(|table| 1 + table.len().min(most)).sum()
    };
    while needs(&tables, LEAST) > height {
        tables.pop();
    }
    let most = (LEAST..=height).rfind(|&most| needs(&tables, most) <= height).unwrap_or(LEAST);
    tables.into_iter().map(|table| sections::cut(table, most)).collect()
}

fn clip(text: &str, mut width: usize) -> String {
    let fits =
        |c: &char| width.checked_sub(c.width().unwrap_or(0)).map(|left| width = left).is_some();
    text.chars().take_while(fits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_tables_give_way_to_short_ones() {
        let heights = |height| -> Vec<_> {
            let tables = [2, 0, 100, 5].map(|length| vec![String::new(); length]);
            share(tables.into(), height).iter().map(Vec::len).collect()
        };
        assert_eq!(
            [heights(23), heights(12), heights(7)],
            [vec![2, 13, 5], vec![2, 3, 3], vec![2, 3]]
        );
        assert_eq!(heights(0), [0; 0]);
    }

    #[test]
    fn a_sparkline_shows_the_latest_rates() {
        let mut history = History::default();
        for sent_bytes in [900, 900, 1000, 1400, 2200] {
            history.record(Traffic { sent_bytes, ..Traffic::default() }, 2.0);
        }
        assert_eq!((history.sparkline(4), history.sent), (" ▁▄█".into(), 400.0));
    }
}
