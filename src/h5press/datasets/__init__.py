"""What PyTorch reads: rows, volumes, frames, tensor groups and token windows, and the loader."""
