"""Table input: readers for CSV, Excel and Parquet files, and parsers for numbers and dates.

This package does not depend on preprocessing, training or models.
"""
