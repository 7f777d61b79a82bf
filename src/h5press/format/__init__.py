"""The one place that knows the layout: schema, column kinds in both directions, and checksums."""
