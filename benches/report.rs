//! The table of ratios that a run ends with.

use std::fmt::{self, Display};
use std::time::Duration;

use comfy_table::{Table, presets::ASCII_MARKDOWN};

/// What a figure is meant to be.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub struct Report {
    is_quick: bool,
    table: Table,
}

impl Report {
    pub fn new(is_quick: bool) -> Self {
        let mut table = Table::new();
        table.load_style(ASCII_MARKDOWN);
        table.set_header(["What", "Baseline", "Lockstep", "Result", "Target", ""]);
        Self { is_quick, table }
    }

    /// A benchmark's size, or its stand-in under `--quick`.
    pub fn size<T>(&self, full: T, quick: T) -> T {
        if self.is_quick { quick } else { full }
    }

    /// Adds a row. `result` has a unit, such as `x as fast`, and is what `target` is for.
    pub fn add(
        &mut self,
        what: &str,
        [baseline, ours]: [String; 2],
        (result, unit): (f64, &str),
        target: Target,
    ) {
        let (wanted, is_met) = match target {
            _ if self.is_quick => (String::new(), true),
            Target::AtLeast(least) => (format!("at least {least}"), result >= least),
            Target::AtMost(most) => (format!("at most {most}"), result <= most),
            Target::None => (String::new(), true),
        };
        let (result, verdict) = (format!("{result:.2}{unit}"), if is_met { "" } else { "MISSED" });
        println!("{what}: {result} {verdict}");
        self.table.add_row([what, &baseline, &ours, &result, &wanted, verdict]);
    }

    /// A row for how many times as fast as `baseline` Lockstep is.
    pub fn faster(&mut self, what: &str, baseline: Duration, ours: Duration, target: Target) {
        let ratio = baseline.div_duration_f64(ours);
        self.add(what, [baseline, ours].map(time), (ratio, "x as fast"), target);
    }

    /// A row for how many times as long as `baseline` Lockstep takes.
    pub fn longer(&mut self, what: &str, baseline: Duration, ours: Duration, target: Target) {
        let ratio = ours.div_duration_f64(baseline);
        self.add(what, [baseline, ours].map(time), (ratio, "x as long"), target);
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.fmt(f)
    }
}

/// A time as people read it.
pub fn time(time: Duration) -> String {
    format!("{time:.2?}")
}
