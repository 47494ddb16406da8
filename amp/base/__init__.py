"""What every other layer uses: formats, trees, source sites, errors, files and devices."""
