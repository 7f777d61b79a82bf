"""From inputs to rows: the user's transforms, and the steps on whole columns."""
