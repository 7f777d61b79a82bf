"""Any HDF5 dataset by byte offset, and the safe replacement of files. Knows nothing of packs."""
