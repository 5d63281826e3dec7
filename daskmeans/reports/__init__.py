"""The HTML report. Only ``charts`` imports matplotlib, and workers import only ``survey``."""
