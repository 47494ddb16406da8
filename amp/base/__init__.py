"""Provide what every layer uses: formats, trees, source sites, errors, files and devices."""
