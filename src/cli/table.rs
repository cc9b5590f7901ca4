//! Tables as kubectl prints them.

use comfy_table::Table;
use comfy_table::presets::NOTHING;

use crate::model::text;

/// Cells are escaped, since peers choose their text.
pub fn render<Row: IntoIterator<Item = String>>(
    columns: impl IntoIterator<Item = &'static str>,
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let cell = |cell: String| if cell.is_empty() { "-".into() } else { text::escaped(&cell) };
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(Vec::from_iter(columns));
    table.add_rows(rows.into_iter().map(|row| Vec::from_iter(row.into_iter().map(cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// Moves a terminal's cursor home and clears it, for the next table of a `--watch`.
pub const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
