"""Things to pack, as ordered rows: Python objects, folders, tables, arrays, volumes and other packs."""
