"""Batch inference on Spark.

`driver` (for files) and `dataframe` create the tasks. Each task uses `executor` to send its rows to
the one `engine_server` of its executor.
"""
