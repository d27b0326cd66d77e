"""Finding the user's data files, and reading documents from those that hold raw text.

`listing` turns a path, a folder or a pattern into files, and `documents` reads them. The other
modules serve these two.
"""
