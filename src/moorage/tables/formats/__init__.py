"""A reader and a writer for each file format. `tables/files.py` chooses among them."""
