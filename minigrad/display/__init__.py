"""Presentation of results: terminal text, HTML for Jupyter and reports, plots and progress bars."""
