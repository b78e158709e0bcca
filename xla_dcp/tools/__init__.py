"""The work behind the commands of `xla-dcp`. None of it is public API."""
