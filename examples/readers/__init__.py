"""Readers for the files that the examples take. Each gives what a clean file would, or raises `files.FileError`."""
