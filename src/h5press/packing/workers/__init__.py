"""Where the work runs, and how it is dealt out."""
