"""The bundled models and data sets; README.md gives their sources."""
