"""What users call: saving, restoring, loading, and managing a run."""
