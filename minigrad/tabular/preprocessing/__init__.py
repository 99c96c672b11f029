"""Conversion of a parsed table to numeric features and targets: type inference, splitting, clipping and encoding."""
