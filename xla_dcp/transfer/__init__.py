"""Moving bytes between memory and a store, in parallel and within a memory budget."""
