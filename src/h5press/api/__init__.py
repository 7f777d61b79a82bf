"""Packing, verifying, comparing and describing files, without Prefect."""
