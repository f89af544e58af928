"""Pages that travel from a prefill worker to a decode worker."""
