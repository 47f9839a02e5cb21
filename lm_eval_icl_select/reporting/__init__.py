"""The HTML report and its figures. They are built from stored files, and need no model."""
