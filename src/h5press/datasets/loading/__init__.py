"""The one loader: the order of an epoch, and how its rows become batches."""
