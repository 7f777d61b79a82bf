"""Well-known layouts of datasets. Each reader lists a table of cells and files, which is packed as any table is."""
