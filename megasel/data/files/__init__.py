"""Finding the user's data files, and reading documents from those that hold raw text.

`listing` turns a path, a folder or a pattern into files, and `documents` reads them. The other
modules serve these two:

- `names` and `formats` say what a file holds, by its name and by its first bytes.
- `streams` handles pipes and compression, and `textfiles` encodings and bad lines.
- `json_records` and `tables` parse the formats that hold a document in each record.
- `repeats` finds files whose data another file holds too.
- `earlier_rules` keeps the behaviour that runs from before checkpoint format 3 rely on.
"""
