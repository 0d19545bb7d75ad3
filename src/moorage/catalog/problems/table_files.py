"""Problems with the files that `batch` reads and writes."""

from moorage.catalog.problem import Problem
from moorage.catalog.problems.files import DISK_FULL

TABLE_FORMAT = Problem(
    "table-format",
    "layout",
    "{name} {found}.",
    "{hint}",
    about="The file is in a format that `batch` does not read or write.",
    remedy="Use CSV, TSV, JSON Lines, Parquet or xlsx.",
)
TABLE_EMPTY = Problem(
    "table-empty",
    "payload",
    "{name} holds no table: it has no column names.",
    "Name a file whose rows stand under a header.",
    about="The input has no header.",
)
TABLE_DAMAGED = Problem(
    "table-damaged",
    "payload",
    "{name} cannot be read as {kind}: {cause}",
    "Copy or export it again.",
    about="The input is cut off or damaged.",
)
TABLE_ENCODING = Problem(
    "table-encoding",
    "payload",
    "{name} is not {encoding} text throughout: {detail}.",
    "Name its encoding with --encoding (such as cp1252, cp1251 or shift_jis), or save it as UTF-8.",
    about="The input's encoding is unknown, or is not the same throughout.",
)
UNCLOSED_QUOTE = Problem(
    "unclosed-quote",
    "payload",
    "A quote in the row at line {line} is not closed where its cell ends, so the rows after it "
    "cannot be told apart: {text}",
    'Close the quote, and double any quote inside the cell (""). If the cells are not separated '
    "by {delimiter}, give --delimiter.",
    about="A quoted cell has no proper end, and would swallow the rows after it.",
    remedy='Close the quote, and double any quote inside the cell ("").',
)
ROW_TOO_LONG = Problem(
    "row-too-long",
    "limits",
    "The row at line {line} has more than {most:,} characters.",
    "Look there for a quote that is never closed, or split the document over several rows.",
    about="A row of the input is longer than `batch` reads.",
)
EXTRA_CELLS = Problem(
    "extra-cells",
    "payload",
    "The row at line {line} has {cells} cells under a header of {columns}, so its cells may be "
    "in the wrong columns.",
    "Put quotes around text that contains the delimiter, or give --delimiter.",
    about="A row has more cells than the header has names.",
)
INVALID_JSON_ROW = Problem(
    "invalid-json-row",
    "payload",
    "Line {line} is no JSON object: {cause}.",
    'Correct or remove it. Each row is one object, such as {{"text": "..."}}.',
    about="A row of a JSON Lines file is no JSON object.",
)
SHEET_UNCLEAR = Problem(
    "sheet-unclear",
    "settings",
    "{reason}",
    "Choose one with --sheet: {sheets}.",
    about="The workbook has no sheet of that name, or several that fit.",
    remedy="Choose one with --sheet.",
)
FORMULA_NOT_CALCULATED = Problem(
    "formula-not-calculated",
    "payload",
    "Row {row} of the column '{column}' has a formula whose result the file does not hold.",
    "Open the workbook in a spreadsheet program and save it, which stores the results.",
    about="A cell that the prompt uses has a formula that was never calculated.",
)
TABLE_NOT_WRITTEN = Problem(
    "table-not-written",
    "access",
    "{output} cannot be written: {reason}.",
    "{hint}",
    about="The output of `batch` cannot be written.",
    remedy="Name a file in a folder that exists and may be written to.",
)
TABLE_DISK_FULL = DISK_FULL.variant(
    message="The disk of {output} is full. Any earlier file of that name is as it was.",
    fix="Free some space, and run the same command again.",
)
