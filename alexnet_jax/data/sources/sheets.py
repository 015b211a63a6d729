"""Tables matched to the pictures: what each says of them, and which of several tables give the labels."""

from collections.abc import Callable, Collection, Iterator

from alexnet_jax.config import Input
from alexnet_jax.data.sources import parquet
from alexnet_jax.data.sources.columns import Columns, Labels, check_column_flags, file_column, named_column
from alexnet_jax.data.sources.homes import Folders, Home, homes
from alexnet_jax.data.sources.listing import COLUMN_FIELDS, File, Unclear, refuse_choices, some, without_suffix
from alexnet_jax.data.sources.naming import FILE_WORDS, is_remark, names_labels, plain_label, split_of, words
from alexnet_jax.data.sources.tables import Index, Table, Unrelated, names_a_split, names_no_picture, read_table, spread
from alexnet_jax.errors import UserError

ANSWER_WORDS = {"submission", "submissions", "submit", "prediction", "predictions", "preds"}
SAMPLE_WORDS = {"sample", "example", "template"}


class Sheet:
    """A table whose rows have found their pictures. Raises Unclear if none does."""

    def __init__(self, table: Table, index: Index, folders: Folders, by_name: dict[str, Home], input: Input) -> None:
        """`by_name` has the splits that the folders' names give if none of them is a class."""
        self.table, self.folders = table, folders
        self.folder, _, base = table.name.rpartition("/")
        self.stem = without_suffix(base)
        chosen = named_column(table, input.file_column)
        self.names = file_column(table, index) if chosen is None else chosen
        candidates = dict(self._candidates(index))
        if not candidates:
            raise names_no_picture(table.name)
        self.columns = Columns(table, list(candidates), self.names, input)

        # The table's folder names a split only if the pictures are elsewhere. Otherwise it may be a class.
        apart = not next(iter(candidates.values()))[0].name.startswith(self.folder + "/")
        self.split = split_of(self.stem) or (split_of(self.folder.rpartition("/")[2]) if apart else "")
        self.row_splits = self.columns.splits(candidates)
        self.pictures: dict[int, File] = {}  # by row
        self.ambiguous: dict[int, list[File]] = {}
        for row, files in candidates.items():
            if len(files) == 1 or len(files := self._nearest(row, files, by_name)) == 1:
                self.pictures[row] = files[0]
            else:
                self.ambiguous[row] = files
        self.missing = [row for row, cells in enumerate(table.rows) if cells[self.names] and row not in candidates]

        self.labels: Labels | None = None
        self.doubt: Unclear | None = None  # why it has no labels, though it may
        try:
            if input.label_column is None or self.columns.label_column is not None:
                self.labels = self.columns.labels()
        except Unclear as doubt:
            self.doubt = doubt

    def _candidates(self, index: Index) -> Iterator[tuple[int, list[File]]]:
        """A table that names pictures in its own folder does not mean their namesakes elsewhere."""
        prefix = self.folder + "/"

        def beside(cell: str) -> list[File]:
            return [file for file in index.find(prefix + cell) or index.find(cell) if file.name.startswith(prefix)]

        local = self.folder and any(beside(row[self.names]) for row in spread(self.table.rows))
        for row, cell in enumerate(cells[self.names] for cells in self.table.rows):
            files = beside(cell) if local else []
            if files or (files := index.find(cell) if not local or "/" in cell or "\\" in cell else []):
                yield row, files

    def _nearest(self, row: int, files: list[File], by_name: dict[str, Home]) -> list[File]:
        """Of pictures that share a name, those in the row's split, at its very path, or in a folder that it names."""
        cells, split = self.table.rows[row], self.row_splits.get(row, self.split)
        path = f"{self.folder}/{cells[self.names]}".removeprefix("/")
        preferences: list[Callable[[File], object]] = [
            lambda file: split and (by_name[file.folder].split or "train") == split,
            lambda file: file.name == path,
            lambda file: file.folder and file.folder.rpartition("/")[2] in cells,
        ]
        for preferred in preferences:
            files = list(filter(preferred, files)) or files
        return files

    def check(self) -> None:
        """Refuse what matters only now that the table is being used."""
        table = self.table
        for row, files in self.ambiguous.items():
            name, found = table.rows[row][self.names], some(file.name for file in files)
            raise UserError(f"{table.place(row)}: {name} could be any of {found}. Give its folder too.")
        for row in self.pictures:
            if any(table.rows[row][len(table.head) :]):
                raise UserError(f"{table.place(row)} has more cells than the first row. Quote labels with commas.")

    def label_at(self, row: int) -> str:
        return self.labels.cells[row] if self.labels else ""

    def split_at(self, row: int) -> str:
        """By its cell, the table's name, or the picture's folder. No name moves a held-out folder into training."""
        home = self.folders.homes[self.pictures[row].folder].split
        return self.row_splits.get(row) or (home or self.split if self.split == "train" else self.split or home)

    def vocabulary(self) -> set[str]:
        return set(map(self.label_at, self.columns.found)) - {""}

    def is_test(self) -> bool:
        return bool(self.pictures) and all(self.split_at(row) == "test" for row in self.pictures)

    def claims_labels(self) -> bool:
        """Whether it is meant to label its pictures. A table of test pictures often has only other columns."""
        return bool(self.labels and self.labels.stated) or (bool(self.labels or self.doubt) and not self.is_test())

    def is_made_up(self) -> bool:
        """Whether it holds sample answers or a model's: by its name, or as it gives all test pictures one label."""
        named = set(words(self.stem))
        if named & ANSWER_WORDS or (named & SAMPLE_WORDS and self.is_test()):
            return True
        if len(labels := self.vocabulary()) != 1 or len(self.pictures) < 3:
            return False
        folders = next(iter(self.pictures.values())).folder.split("/")
        is_named = plain_label(labels.pop()) in map(plain_label, (*folders, *named))  # a table for each class
        return not is_named and (self.is_test() or bool(named & SAMPLE_WORDS))

    def fits_by_chance(self) -> bool:
        """Whether its numbers count classes or epochs, and only happen to be pictures' names."""
        table, found = self.table, self.columns.found
        if not all(table.rows[row][self.names].isdecimal() for row in found):
            return False
        heading = set(words(table.head[self.names]))
        legend = len(self.vocabulary()) == len(found) < len(self.folders.pictures) / 2 and not self.split
        log = heading and heading.isdisjoint({*FILE_WORDS, "id", "name"}) and not any(map(names_labels, table.head))
        return not self.row_splits and (legend or (bool(log) and len(self.folders.classes) > 1))

    def column_among(self, labels: Collection[str], rows: Collection[int]) -> Labels | None:
        """The column in which most of these rows have one of these labels. Numbers may do so by chance."""
        own = self.labels
        meant = own and (own.stated or names_labels(own.heading) or not any(self.table.head) or not self.is_test())
        for column in ([own] if own else []) + [self.columns.column(i, stated=True) for i in self.columns.others]:
            cells = (column.cells[row] for row in rows)
            fitting = (cell for cell in cells if (column is own and meant) or not cell.isdecimal())
            if sum(plain_label(cell) in labels for cell in fitting) > len(rows) / 2:
                return column
        return None

    def take_missing(self) -> Iterator[tuple[str, str, str]]:
        """The split, name and label of each missing picture. Rows such as a total, with no known label, stay."""
        vocabulary = self.vocabulary()
        rows = [row for row in self.missing if self.label_at(row) in vocabulary]
        self.missing = [row for row in self.missing if self.label_at(row) not in vocabulary]
        splits, usual = self.columns.splits(rows), next(map(self.split_at, self.pictures), "")
        for row in rows:
            name = self.table.rows[row][self.names]
            if "\N{REPLACEMENT CHARACTER}" in name:
                raise UserError(f"{self.table.place(row)} has accents in an unknown encoding. Save it as CSV UTF-8.")
            split = splits.get(row) or self.split or split_of(name.rpartition("/")[0]) or usual
            yield split or "train", name, self.label_at(row)

    def unused_columns(self) -> list[str]:
        """The headings of those that hold neither its files, its labels nor its splits."""
        if self.labels and not self.labels.heading:
            return []
        headings = map(self.table.heading, self.columns.others)
        return [heading for heading in headings if not (self.labels and heading == self.labels.heading)]

    def missing_note(self) -> list[str]:
        rows = [f"{self.table.rows[row][self.names]} (line {self.table.lines[row]})" for row in self.missing]
        return [f"Left out the rows of {self.table.name} that name no picture: {some(rows, 3)}."] if rows else []


def read_sheets(files: list[File], folders: Folders, input: Input) -> tuple[list[Sheet], list[Unclear]]:
    """The tables that name some of the pictures, and what is wrong with the others."""
    if not files:
        refuse_choices(input, "the data has no table", COLUMN_FIELDS)
        return [], []
    index, by_name = Index(folders.pictures), homes(folders.root, [])
    sheets, doubts = [], []
    for file in files:
        try:
            table = parquet.read_table(file) if parquet.is_parquet(file) else read_table(file, index)
            sheets.append(Sheet(table, index, folders, by_name, input))
        except Unclear as doubt:
            doubts.append(doubt)
            if names_a_split(file) and input.split_column is None and not folders.have_splits():
                raise UserError(
                    f"{file.name} seems to hold the splits, but cannot be matched to the pictures. Give it "
                    "columns of file names and of splits, or give --input.split-column '' to split anew."
                ) from doubt
    doubts.sort(key=lambda doubt: isinstance(doubt, Unrelated))  # the likeliest cause first
    if not sheets and any(getattr(input, field) for field in COLUMN_FIELDS):
        raise doubts[0]
    check_column_flags([sheet.table for sheet in sheets], input)
    if input.split_column == "":
        has_splits = any(sheet.split or sheet.columns.split_columns for sheet in sheets)
        if not (has_splits or len(sheets) > 1 or any(map(names_a_split, files))):
            refuse_choices(input, "no table has splits", ["split_column"])
        for sheet in sheets:
            sheet.split = ""
    return sheets, doubts


def labelling(sheets: list[Sheet]) -> list[Sheet]:
    """The tables that give the labels: the likeliest, and those that go on in the same way."""

    def likelihood(sheet: Sheet) -> tuple[bool, bool, bool, int]:
        assert sheet.labels
        return not is_remark(sheet.labels.heading), not sheet.is_test(), sheet.labels.stated, len(sheet.pictures)

    lead = max((sheet for sheet in sheets if sheet.labels), key=likelihood, default=None)
    for sheet in sheets:
        if lead and sheet is not lead:
            sheet.labels = _following(sheet, lead)
    used = [sheet for sheet in sheets if sheet.labels]
    labelled = {file.name for sheet in used for file in sheet.pictures.values()}
    weak = not (lead and lead.labels and (lead.labels.stated or names_labels(lead.labels.heading)))
    for sheet in sheets:
        if sheet.doubt and not sheet.labels and not (used and sheet.is_test()):
            passed_over = sum(file.name not in labelled for file in sheet.pictures.values()) > len(sheet.pictures) / 2
            if weak or passed_over:
                raise sheet.doubt
    return used


def _following(sheet: Sheet, lead: Sheet) -> Labels | None:
    """A further table's labels. A test table often has every column of the training table but that one."""
    assert lead.labels
    own, heading = sheet.labels, lead.labels.heading
    if heading and heading in lead.table.head and heading in sheet.table.head:
        return sheet.columns.column(sheet.table.head.index(heading), lead.labels.stated)
    if own and own.heading and own.heading in lead.table.head:
        return None
    if own and (own.stated or not any(sheet.table.head + lead.table.head)):
        return own
    alike = sheet.column_among(set(map(plain_label, lead.vocabulary())), sheet.columns.found)
    if alike or not own or is_remark(own.heading) or sheet.is_test():
        return alike
    return own if sheet.split or not lead.labels.stated else None
