"""What rows depend on besides their inputs: code, files, environment variables and state."""
