"""Number formats and their arithmetic. Weights stay packed from disk to kernel."""
