"""Trials as CSV and Parquet files."""
