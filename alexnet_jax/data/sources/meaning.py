"""The one place that weighs folders against tables.

It acts when one reading explains all the evidence. Otherwise it refuses, with the readings that it found and the flag
that chooses. Whatever it passes over, it says.
"""

from collections import defaultdict
from collections.abc import Iterable

from alexnet_jax.config import Input
from alexnet_jax.data.sources.columns import Labels
from alexnet_jax.data.sources.homes import Folders, Home, homes
from alexnet_jax.data.sources.labels import checked_classes
from alexnet_jax.data.sources.listing import Example, File, Listing, Reading, left_out, refuse_choices, some
from alexnet_jax.data.sources.naming import is_remark, names_labels, plain_label, split_of, subject, words
from alexnet_jax.data.sources.sheets import Sheet, labelling, read_sheets
from alexnet_jax.data.sources.tables import SPREADSHEET, Unrelated
from alexnet_jax.errors import UserError


def meaning(pictures: list[File], tables: list[File], input: Input, table_given: bool = False) -> Reading:
    """The labels and splits of some pictures. It has no splits if nothing labels them.

    `table_given`: the user gave the table as the data, so it outranks the folders.
    """
    if input.class_depth is not None and input.label_column is not None:
        raise UserError("--input.class-depth and --input.label-column both say where the labels are. Give one.")
    folders = Folders(pictures, input.class_depth)
    sheets, doubts = read_sheets(tables, folders, input)
    sheets = [sheet for sheet in sheets if table_given or not (sheet.is_made_up() or sheet.fits_by_chance())]

    # Labels: from tables where they outrank the folders. Otherwise tables label only what the folders do not.
    chosen = table_given or input.label_column is not None
    by_tables = input.class_depth is None and (chosen or len(folders.classes) < 2 or _tables_outrank(sheets, folders))
    if by_tables and (used := labelling(sheets)):
        _check_against_doubt(used, folders, chosen)
        _drop_folder_labels(used, folders)
        labels_from, listing = _described(used), _missing(used)
    else:
        used = _label_the_rest(sheets, folders, strict=input.class_depth is None)
        labels_from, listing = "the folders' names" + (f", and {_described(used)}" if used else ""), defaultdict(list)
    labels = _labels(used, input)

    # Splits: from any table that has them, and otherwise from the folders.
    splitting = [sheet for sheet in sheets if sheet.row_splits or sheet.split]
    splits = _splits(splitting)
    used += [sheet for sheet in splitting if sheet not in used]
    if not splits and not folders.have_splits() and input.split_column is None:
        _check_unused_lists([sheet for sheet in sheets if sheet not in used], folders)
    if not used:
        refuse_choices(input, "no table gives labels or splits", ["file_column"])
    lists_all = table_given or ({"train"} < set(splits.values()) and not folders.have_splits())
    listed = _listed(used) if lists_all else None

    unlabelled, unlisted = [], []
    for file in folders.pictures:
        split, label = folders.homes[file.folder]
        if not (label := labels.get(file.name, label)):
            unlabelled.append(file.name)
        elif listed and file.name not in listed:
            unlisted.append(file.name)
        else:
            listing[splits.get(file.name, split) or "train"].append(Example(file, label))
    wrapped = by_tables and not used and doubts and not isinstance(doubts[0], Unrelated)  # one folder is no class
    if (wrapped or not listing) and (folders.doubt or doubts):
        raise folders.doubt or doubts[0]

    notes = folders.notes + left_out(unlabelled, "with no label") + left_out(unlisted, "in no list of the splits")
    notes += [note for sheet in used for note in sheet.missing_note()][:3]
    if idle := dict.fromkeys(heading for sheet in used for heading in sheet.unused_columns()):
        notes.append(f"Took nothing from these columns: {some(idle)}.")
    if unused := sorted({file.name for file in tables} - {sheet.table.name for sheet in used}):
        notes.append(f"Took no labels or splits from {some(unused, 3)}.")
    return Reading(_split_by_file_names(dict(listing)), labels_from, notes)


def _listed(sheets: Iterable[Sheet]) -> set[str]:
    return {file.name for sheet in sheets for file in sheet.pictures.values()}


def _described(sheets: list[Sheet]) -> str:
    return f"{sheets[0].labels} of {some((sheet.table.name for sheet in sheets), 3)}"


def _translation(sheet: Sheet, labels: Labels | None, folders: Folders) -> dict[str, str]:
    """The class folder of each of these labels, if they sort the pictures just as the folders do."""
    pairs = {(labels.cells[row], folders.class_of(file)) for row, file in sheet.pictures.items()} if labels else set()
    pairs = {pair for pair in pairs if all(pair)}
    crossed = any(not cell.isdecimal() and folders.spelled.get(plain_label(cell), name) != name for cell, name in pairs)
    return dict(pairs) if len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}) and not crossed else {}


def _tables_outrank(sheets: list[Sheet], folders: Folders) -> bool:
    """Whether tables give the labels although there are class folders. Refuses those that only contradict them."""
    stated = [sheet for sheet in sheets if sheet.labels and sheet.labels.stated]
    differing = [sheet for sheet in stated if not _translation(sheet, sheet.labels, folders)]
    # A text file of paths and class numbers adds nothing to the folders, whose names are better.
    if folders.mostly_among(_listed(s for s in stated if s in differing or SPREADSHEET.search(s.table.name))):
        return True

    rivals = {}  # with the class folders whose pictures they list
    for sheet in sheets:
        touched, columns = set(map(folders.class_of, sheet.pictures.values())) - {""}, sheet.columns
        twins = (_translation(sheet, columns.column(i, stated=False), folders) for i in columns.others)
        suspect = sheet in differing or (sheet not in stated and columns.classlike())
        if touched and suspect and not (len(touched) > 1 and any(twins)):
            rivals[sheet] = touched
    if rivals.keys().isdisjoint(stated) and not folders.mostly_among(_listed(rivals)):
        return False
    if all(words(name) and not subject(name) for touched in rivals.values() for name in touched):
        return True  # they label the pictures inside folders such as images/ and train/

    sheet = max(rivals, key=lambda sheet: sheet in stated)
    heading = sheet.table.heading((sheet.columns.classlike() or sheet.columns.others)[0])
    depth = next(path.count("/") + 1 for path, home in folders.homes.items() if home.label)
    flag = f"--input.label-column {sheet.labels.heading if sheet.labels else heading!r}"
    raise UserError(
        f"The labels could be the folders' names, {some(sorted(folders.classes), 3)} (--input.class-depth {depth}), or "
        f"in {sheet.table.name} ({'give it as the data' if sheet.labels and not sheet.labels.heading else flag})."
    )


def _check_against_doubt(sheets: list[Sheet], folders: Folders, chosen: bool) -> None:
    """Where the folders may be classes after all, only tables that are plainly of labels settle the matter."""
    if chosen or not folders.doubt:
        return
    labels = [sheet.labels for sheet in sheets if sheet.labels]
    if not (any(own.stated or names_labels(own.heading) for own in labels) and folders.mostly_among(_listed(sheets))):
        other = f" Or take the labels from {sheets[0].table.name}, with --input.label-column."
        raise UserError(str(folders.doubt) + other * (not is_remark(labels[0].heading)))


def _drop_folder_labels(sheets: list[Sheet], folders: Folders) -> None:
    """If the folders are the tables' classes under any names, they still label a split that has no table."""
    renamed = {name: label for s in sheets for label, name in _translation(s, s.labels, folders).items()}
    if len(set(renamed.values())) < 2:
        folders.homes = homes(folders.root, [])
        return
    tabled = {folders.homes[file.folder].split for sheet in sheets for file in sheet.pictures.values()}
    for path, (split, name) in folders.homes.items():
        folders.homes[path] = Home(split, "" if split in tabled else renamed.get(name, ""))


def _label_the_rest(sheets: list[Sheet], folders: Folders, strict: bool) -> list[Sheet]:
    """The tables that label a split which is not sorted into the class folders. Their labels become the folders'."""
    translations = (_translation(sheet, sheet.labels, folders) for sheet in sheets)
    classes = folders.spelled | {plain_label(label): name for names in translations for label, name in names.items()}
    used = []
    for sheet in sheets:
        outside = {row for row, file in sheet.pictures.items() if not folders.class_of(file) and sheet.split_at(row)}
        if not outside:
            continue
        if labels := sheet.column_among(classes, outside):
            cells = [classes.get(plain_label(cell), cell) * (row in outside) for row, cell in enumerate(labels.cells)]
            sheet.labels = labels._replace(cells=cells)
            used.append(sheet)
        elif strict and len(outside) == len(sheet.pictures) and sheet.claims_labels():
            raise UserError(
                f"No column of {sheet.table.name} has the folders' classes, {some(sorted(folders.classes), 3)}. "
                "Label its pictures with those names, or move it away."
            )
    return used


def _labels(sheets: list[Sheet], input: Input) -> dict[str, str]:
    """The label that the tables give each picture, by its name."""
    labels: dict[str, str] = {}
    places: dict[str, str] = {}  # of each label's first row
    for sheet in sheets:
        sheet.check()
        for row, file in sheet.pictures.items():
            if label := sheet.label_at(row):
                if label not in places:
                    places[label] = sheet.table.place(row)
                if labels.setdefault(file.name, label) != label:
                    raise _conflict(sheets, sheet, row, labels[file.name], label)
    classes = checked_classes(places, chosen=input.label_column is not None)
    return {name: classes[label] for name, label in labels.items()}


def _splits(sheets: list[Sheet]) -> dict[str, str]:
    """The split that the tables give each picture, by its name. Other lists may divide that of trainval.txt."""
    splits: dict[str, str] = {}
    broad = [s for s in sheets if not s.row_splits and s.split == "train" and "val" in "".join(words(s.stem))]
    for sheet in sorted(sheets, key=broad.__contains__):
        sheet.check()
        for row, file in sheet.pictures.items():
            if splits.setdefault(file.name, split := sheet.split_at(row)) != split and sheet not in broad:
                raise _conflict(sheets, sheet, row, splits[file.name], split)
    return splits


def _check_unused_lists(sheets: list[Sheet], folders: Folders) -> None:
    """Refuse lists that divide the pictures among them, across the classes, as splits under other names do."""
    lists = [sheet for sheet in sheets if len(sheet.pictures) < len(folders.pictures)]
    lists = [sheet for sheet in lists if len(set(map(folders.class_of, sheet.pictures.values()))) > 1]
    listed = _listed(lists)
    if lists[1:] and sum(len(sheet.pictures) for sheet in lists) == len(listed) >= 0.9 * len(folders.pictures):
        raise UserError(
            f"{some((sheet.table.name for sheet in lists), 3)} divide the pictures as splits do. "
            "Name them train, val and test, or give --input.split-column '' to split anew."
        )


def _conflict(sheets: list[Sheet], sheet: Sheet, row: int, first: str, second: str) -> UserError:
    file = sheet.pictures[row]
    earlier = next(s.table.place(r) for s in sheets for r, other in s.pictures.items() if other is file)
    return UserError(f"{file.name} is {first} in {earlier}, but {second} in {sheet.table.place(row)}. Keep one.")


def _missing(sheets: list[Sheet]) -> Listing:
    """The rows whose pictures are missing. They count as unreadable pictures, of which only so many are allowed."""
    listing = defaultdict(list)
    for sheet in sheets:
        for split, name, label in sheet.take_missing():
            listing[split].append(Example(File(name, bytes), label))
    return listing


def _split_by_file_names(listing: Listing) -> Listing:
    """The splits of `cat/train_1.jpg` and `cat/test_1.jpg`, where nearly all are named so and nothing else splits."""
    if listing.keys() != {"train"}:
        return listing
    divided, unnamed = defaultdict(list), 0
    for example in listing["train"]:
        unnamed += not (split := split_of(example.file.stem))
        if unnamed > len(listing["train"]) / 10:
            return listing
        divided[split or "train"].append(example)
    mixed = all(len({example.label for example in examples}) > 1 for examples in divided.values())
    return dict(divided) if "train" in divided and mixed else listing
