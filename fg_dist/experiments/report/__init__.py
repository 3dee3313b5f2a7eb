"""`fg-dist report`: from runs to tables, figures and one page."""
