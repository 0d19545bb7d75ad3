"""Templates, sampling parameters and output processing, for any engine."""
