"""One small protocol for the parts of a tensor that this host holds, and an adapter a kind."""
