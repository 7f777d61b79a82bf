"""Files in a bucket or on the web: reaching them, and keeping what has been fetched."""
