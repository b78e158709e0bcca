"""Bytes by name, on a disk or in a bucket."""
