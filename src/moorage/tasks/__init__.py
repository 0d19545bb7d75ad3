"""Turn a client's body into engine requests, and their results into an answer, for each task."""
