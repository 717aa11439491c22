//! Text in columns, safe to put on a terminal whatever programs and files have called things.

use unicode_width::UnicodeWidthStr;

pub struct Table {
    /// A heading that ends in `>` is set to the right, with its column.
    headings: &'static [&'static str],
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        headings: &'static [&'static str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let clean = |row: [String; N]| row.iter().map(|cell| printable(cell)).collect();
        Self { headings, rows: rows.into_iter().map(clean).collect() }
    }

    /// The headings and then the rows, or nothing if there are no rows.
    pub fn lines(&self) -> Vec<String> {
        if self.rows.is_empty() {
            return Vec::new();
        }
        let headings: Vec<_> =
            self.headings.iter().map(|heading| heading.trim_end_matches('>').into()).collect();
        let rows = || [&headings].into_iter().chain(&self.rows);
        let widths: Vec<_> = (0..headings.len())
            .map(|column| rows().map(|row| row[column].width()).max().unwrap_or(0))
            .collect();
        let line = |row: &Vec<String>| {
            let cells =
                row.iter().zip(&widths).zip(self.headings).map(|((cell, width), heading)| {
                    let padding = " ".repeat(width - cell.width());
                    if heading.ends_with('>') { padding + cell } else { format!("{cell}{padding}") }
                });
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        rows().map(line).collect()
    }
}

/// Spells out the characters that would move the cursor or reorder the text.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let spelled = |c: char| match c {
        c if c.is_control() || reorders(c) => c.escape_default().to_string(),
        c => c.to_string(),
    };
    text.chars().map(spelled).collect()
}

/// Three significant digits with a decimal prefix: `0 B`, `4.10 kB`, `12.3 GB`.
pub fn scaled(mut amount: f64, unit: &str) -> String {
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while amount >= 999.5
        && let Some(next) = prefixes.next()
    {
        (amount, prefix) = (amount / 1000.0, next);
    }
    let decimals = match amount {
        _ if prefix.is_empty() => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{amount:.decimals$} {prefix}{unit}").trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_is_in_them() {
        let rows = [["日本", "1"], ["\x1b[2J\n", "200"]].map(|row| row.map(String::from));
        assert_eq!(
            Table::new(&["NAME", "N>"], rows).lines(),
            ["NAME           N", "日本           1", "\\u{1b}[2J\\n  200"]
        );
    }

    #[test]
    fn amounts_keep_three_digits() {
        let amounts = [0.0, 999.0, 999.6, 4096.0, 12.34e9, 99.96e6].map(|bytes| scaled(bytes, "B"));
        assert_eq!(amounts, ["0 B", "999 B", "1.00 kB", "4.10 kB", "12.3 GB", "100 MB"]);
    }
}
