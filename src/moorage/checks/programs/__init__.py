"""Read scripts, notebooks and MLflow folders without running them."""
