"""Rows as things to look at: on the page of `show --html`, in the terminal, and in a run's report."""
