"""Tables: files and frames are parsed into batches of Arrow columns, which are given as rows or as whole parts."""
