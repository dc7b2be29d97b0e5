//! The only way to the terminal. All text passes through [`printable`].

use std::{
    env,
    io::{self, BufWriter, IsTerminal, Write},
    ops::ControlFlow::{self, Break, Continue},
};

use super::{Failure, Result};
pub(crate) use crate::words::printable;

/// What a line stands out for. Its words always say the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tone {
    Plain,
    Title,
    Good,
    Notice,
    Bad,
}

/// A line that is coloured where colour is wanted.
pub(super) type Line = (Tone, String);

/// Whether more can be printed, or else how the command ends.
pub(super) type Flow = ControlFlow<Result>;

/// A reader that has left, such as `head`, is no failure.
fn write(to: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Flow {
    let mut stdout = BufWriter::new(io::stdout().lock());
    match to(&mut stdout).and_then(|()| stdout.flush()) {
        Ok(()) => Continue(()),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Break(Ok(())),
        Err(error) => Break(Err(Failure::new(format!("can't write to standard output: {error}")))),
    }
}

/// The outcome of a command that has no more to print.
pub(super) fn last(flow: Flow) -> Result {
    flow.break_value().unwrap_or(Ok(()))
}

/// Prints lines on standard output.
pub(crate) fn print(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result {
    last(print_more(lines))
}

/// The same, for a command that goes on for as long as it has a reader.
pub(super) fn print_more(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Flow {
    write(|out| {
        lines.into_iter().try_for_each(|line| writeln!(out, "{}", printable(line.as_ref())))
    })
}

/// Prints text as it is. None of it may come from outside this program.
pub(super) fn print_own(text: &[u8]) -> Result {
    last(write(|out| out.write_all(text)))
}

fn takes_escapes() -> bool {
    io::stdout().is_terminal() && env::var_os("TERM").is_some_and(|term| term != "dumb")
}

/// Prints lines in colour on a terminal, unless NO_COLOR is set.
pub(super) fn print_toned(lines: &[Line]) -> Flow {
    let in_colour = takes_escapes() && env::var_os("NO_COLOR").is_none_or(|set| set.is_empty());
    write(|out| lines.iter().try_for_each(|line| writeln!(out, "{}", toned(line, in_colour))))
}

fn toned((tone, text): &Line, in_colour: bool) -> String {
    let code = match tone {
        Tone::Title if in_colour => 1,
        Tone::Bad if in_colour => 31,
        Tone::Good if in_colour => 32,
        Tone::Notice if in_colour => 33,
        _ => return printable(text).into(),
    };
    format!("\x1b[{code}m{}\x1b[0m", printable(text))
}

/// Prints lines in place of the screen's, or elsewhere with a gap after them.
pub(super) fn redraw(lines: &[Line]) -> Flow {
    if takes_escapes() {
        write(|out| out.write_all(b"\x1b[H\x1b[2J"))?;
    }
    print_toned(lines)?;
    print_more([""])
}

/// Prints a line on standard error.
pub(crate) fn note(line: impl AsRef<str>) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "{}", printable(line.as_ref()));
}

/// Prints the service's warnings on standard error.
pub(super) fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
}

/// Tells of progress on standard error, leaving out what the last update said too.
#[derive(Default)]
pub(super) struct Progress {
    last: Vec<String>,
}

impl Progress {
    pub fn update(&mut self, lines: Vec<String>) {
        lines.iter().filter(|line| !self.last.contains(line)).for_each(note);
        self.last = lines;
    }
}

/// Lines of aligned columns. An empty cell shows as `-`, so that `awk` counts columns right.
pub(super) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    Columns::default().lines(header, rows)
}

/// A table that is printed bit by bit. Its columns never get narrower.
#[derive(Default)]
pub(super) struct Columns {
    widths: Vec<u16>,
}

impl Columns {
    /// The lines of more rows, after the header if they are the first.
    pub fn lines(
        &mut self,
        header: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Vec<String> {
        const GAP: u16 = 3;
        let mut table = comfy_table::Table::new();
        table.load_style(comfy_table::presets::NOTHING);
        if !header.is_empty() && self.widths.is_empty() {
            table.set_header(header);
        }
        for row in rows {
            table.add_row(
                row.iter().map(|cell| printable(if cell.is_empty() { "-" } else { cell })),
            );
        }
        let needed = table.column_max_content_widths();
        self.widths.resize(self.widths.len().max(needed.len()), 0);
        for ((column, needed), width) in table.column_iter_mut().zip(needed).zip(&mut self.widths) {
            *width = needed.max(*width);
            column.set_padding((0, (*width - needed).saturating_add(GAP)));
        }
        table.lines().map(|line| line.trim_end().to_owned()).collect()
    }
}

/// One thing in detail: labelled fields, then titled sections.
#[derive(Default)]
pub(super) struct Page {
    fields: Vec<Vec<String>>,
    sections: Vec<String>,
}

impl Page {
    /// Adds a field, unless it is empty.
    pub fn field(mut self, label: &str, value: impl ToString) -> Self {
        let value = value.to_string();
        if !value.is_empty() {
            self.fields.push(vec![format!("{label}:"), value]);
        }
        self
    }

    /// Adds a section, unless it has no lines.
    pub fn section(mut self, title: &str, lines: impl IntoIterator<Item = String>) -> Self {
        let lines: Vec<_> = lines.into_iter().map(|line| format!("  {line}")).collect();
        if !lines.is_empty() {
            self.sections.extend([String::new(), format!("{title}:")]);
            self.sections.extend(lines);
        }
        self
    }

    /// Adds a section that is a table, unless it has no rows.
    pub fn table(
        self,
        title: &str,
        header: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        if rows.is_empty() { self } else { self.section(title, table(header, rows)) }
    }

    pub fn into_lines(self) -> Vec<String> {
        [table(&[], self.fields), self.sections].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_rows_line_up_under_the_first() {
        let (mut columns, header) = (Columns::default(), ["NAME", "STATE"]);
        let mut lines = columns.lines(&header, [vec!["node-10".into(), "Held".into()]]);
        lines.extend(columns.lines(&header, [vec!["n2".into(), "Queued".into()]]));
        assert_eq!(lines, ["NAME      STATE", "node-10   Held", "n2        Queued"]);
    }

    #[test]
    fn only_the_tone_of_a_line_reaches_the_terminal_as_an_escape() {
        let line = (Tone::Bad, "a\x1b[0m".to_owned());
        assert_eq!(toned(&line, true), "\x1b[31ma\\u001b[0m\x1b[0m");
        assert_eq!(toned(&line, false), r"a\u001b[0m");
    }

    #[test]
    fn a_cell_can_neither_drive_the_terminal_nor_forge_a_row() {
        let rows = [vec!["a\x1b[2J\nb\u{9b}".to_owned(), String::new()]];
        assert_eq!(
            table(&["NAME", "NOTE"], rows),
            [r"NAME                  NOTE", r"a\u001b[2J\nb\u009b   -"]
        );
    }
}
