"""The HTML report, and figures for a paper. It reads stored files, and needs no model."""
