"""Segmenters, the programs that cut Japanese text into words."""
