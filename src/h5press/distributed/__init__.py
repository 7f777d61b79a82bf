"""HDF5 datasets as lazy Dask arrays, each part of which is read by the worker that needs it."""

from h5press.distributed.arrays import ArrayTree, load, open, open_dset

__all__ = ["ArrayTree", "load", "open", "open_dset"]
