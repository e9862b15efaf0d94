"""From stored results to comparisons, figures, tables and a page."""
